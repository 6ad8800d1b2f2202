"""Documents as a stream of pieces, so that no file has to fit in memory."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lengthwise.data.text import rows
from lengthwise.data.text.finding import find_files
from lengthwise.data.text.rows import Reading
from lengthwise.errors import UserError
from lengthwise.progress import note

LONGEST_PIECE = 2**18

# Tokenizers end a token between a letter and a space, so a cut there changes no token.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= )", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # whether it begins a document

    def encode(self) -> bytes:
        """What a fingerprint is made of. No text holds the byte that marks a document."""
        return b"\xff" * self.first + self.text.encode()


@dataclass(frozen=True)
class TextFiles:
    """A file of text is one document, and a file of records has one in each row."""

    stamps: dict[Path, tuple[int, int]]  # each file's size and time when it was first read
    reading: Reading
    characters: int
    fingerprint: str  # of the documents, whatever the files' names, formats and encodings

    @classmethod
    def find(cls, paths: Iterable[str | Path], reading: Reading | None = None) -> "TextFiles":
        """Read every file once, so that a bad one is refused before any work is done."""
        paths, reading = list(paths), reading or Reading()
        stamps = {file: _stamp(file) for file in find_files(paths)}
        digest, characters, empty, first_empty = hashlib.sha256(), 0, 0, ""
        for where, blocks in _documents(stamps, reading):
            before = characters
            for piece in cut(blocks, LONGEST_PIECE):
                digest.update(piece.encode())
                characters += len(piece.text)
            if characters == before:
                empty, first_empty = empty + 1, first_empty or where.removesuffix(",")
        if not characters:
            raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
        if empty:
            note(f"Documents left out as empty: {empty:,}. The first is {first_empty}.")
        return cls(stamps, reading, characters, digest.hexdigest())

    def pieces(self, size: int = LONGEST_PIECE) -> Iterator[Piece]:
        for _, blocks in _documents(self.stamps, self.reading):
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


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _documents(files: Iterable[Path], reading: Reading) -> Iterator[tuple[str, Iterable[str]]]:
    """Each document's place, and its text in blocks."""
    for file in files:
        if rows.is_records(file):
            yield from ((where, [text]) for where, text in rows.read(file, reading))
        else:
            yield str(file), reading.text(file, lines=False)
