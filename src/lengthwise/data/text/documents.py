"""Documents as a stream of pieces, so that no file has to fit in memory."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lengthwise.data.text import rows
from lengthwise.data.text.fields import Reading
from lengthwise.data.text.finding import find_files
from lengthwise.errors import UserError
from lengthwise.progress import note
from lengthwise.textio import suffix

LONGEST_PIECE = 2**18
OPENING = 72  # characters

# Tokenizers end a token between a letter and a space, so a cut there changes no token.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= )", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # whether it begins a document

    def encode(self) -> bytes:
        """What a fingerprint is made of. No text contains the byte that marks a document."""
        return b"\xff" * self.first + self.text.encode()


@dataclass
class Tally:
    """What a pass over some files met."""

    kinds: Counter[str] = field(default_factory=Counter)  # files by extension
    fields: dict[str, None] = field(default_factory=dict)  # those that gave rows their text
    documents: int = 0
    characters: int = 0
    empty: int = 0
    first_empty: str = ""
    skipped: list[Path] = field(default_factory=list)
    opening: str = ""

    def lines(self) -> list[str]:
        kinds = ", ".join(
            f"{count:,} {kind or 'with no extension'}" for kind, count in self.kinds.most_common()
        )
        lines = [f"Files: {kinds}. Documents: {self.documents:,}."]
        if self.fields:
            names = " or ".join(map(repr, self.fields))
            lines.append(f"Records give their text from the field {names}.")
        left = [f"{self.empty:,} empty documents"] if self.empty else []
        if self.skipped:
            left.append(
                f"{len(self.skipped):,} hidden or other files and folders, such as "
                f"{self.skipped[0].name}"
            )
        if left:
            lines.append(f"Left out: {'; '.join(left)}.")
        return [*lines, f"The first document begins: {self.opening!r}"]


@dataclass(frozen=True)
class TextFiles:
    """A file of text is one document, and a file of records has one in each row."""

    stamps: dict[Path, tuple[int, int]]  # each file's size and time when it was first read
    reading: Reading
    tally: Tally
    fingerprint: str  # of the documents, whatever the files' names, formats and encodings

    @classmethod
    def find(cls, paths: Iterable[str | Path], reading: Reading | None = None) -> "TextFiles":
        """Read every file once, so that a bad one is refused before any work is done."""
        paths = list(paths)
        reading = reading or Reading()
        tally = Tally()
        digest = hashlib.sha256()
        stamps = {file: _stamp(file) for file in find_files(paths, tally.skipped)}
        tally.kinds.update(map(suffix, stamps))
        for where, name, blocks in _documents(stamps, reading):
            before = tally.characters
            for piece in cut(blocks, LONGEST_PIECE):
                digest.update(piece.encode())
                tally.characters += len(piece.text)
                tally.opening = tally.opening or piece.text[:OPENING]
            if name is not None:
                tally.fields[name] = None
            if tally.characters > before:
                tally.documents += 1
            else:
                tally.empty += 1
                tally.first_empty = tally.first_empty or where.removesuffix(",")
        if not tally.characters:
            raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
        if tally.empty:
            note(f"Documents left out as empty: {tally.empty:,}. The first is {tally.first_empty}.")
        return cls(stamps, reading, tally, digest.hexdigest())

    @property
    def characters(self) -> int:
        return self.tally.characters

    def summary(self) -> list[str]:
        return self.tally.lines()

    def pieces(self, size: int = LONGEST_PIECE) -> Iterator[Piece]:
        for _, _, blocks in _documents(self.stamps, self.reading):
            yield from cut(blocks, size)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """What is made from changed text must not be cached under the old fingerprint."""
        for file, stamp in self.stamps.items():
            if _stamp(file) != stamp:
                raise UserError(f"{file} changed while it was being read. Run the command again.")


@dataclass(frozen=True)
class Texts:
    """Documents that are already in memory."""

    documents: list[str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(piece.encode() for piece in self.pieces())).hexdigest()

    def pieces(self, size: int = LONGEST_PIECE) -> Iterator[Piece]:
        return (piece for text in self.documents for piece in cut([text], size))


def cut(blocks: Iterable[str], size: int) -> Iterator[Piece]:
    """One document in pieces of at most `size` characters."""
    rest, first = "", True
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > size:
            word = _LAST_WORD_END.match(rest, start, start + size)
            end = word.end() if word else start + size
            yield Piece(rest[start:end], first)
            start, first = end, False
        rest = rest[start:]
    if rest:
        yield Piece(rest, first)


def join(pieces: Iterable[Piece]) -> list[str]:
    documents: list[list[str]] = []
    for piece in pieces:
        if piece.first:
            documents.append([])
        documents[-1].append(piece.text)
    return ["".join(parts) for parts in documents]


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _documents(
    files: Iterable[Path], reading: Reading
) -> Iterator[tuple[str, str | None, Iterable[str]]]:
    """Each document's place, the field that it is from, and its text in blocks."""
    for file in files:
        if rows.is_records(file):
            yield from ((where, name, [text]) for where, name, text in rows.read(file, reading))
        else:
            yield str(file), None, reading.text(file, lines=False)
