"""Text files as a stream of pieces, so that no file has to fit in memory. A file is a document."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lengthwise.errors import UserError

LONGEST_PIECE = 2**18

# UTF-32's mark begins with UTF-16's, so it comes first.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_RECORD_FORMATS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"}

# Tokenizers end a token between a letter and a space, so a cut there changes no token.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= )", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # whether it begins a document


@dataclass(frozen=True)
class TextFiles:
    files: list[Path]
    characters: int
    fingerprint: str  # of the decoded text, whatever the files' names and encodings

    @classmethod
    def find(cls, paths: Iterable[str | Path]) -> "TextFiles":
        """Read every file once, so that a bad one is refused before any work is done."""
        paths = [Path(path).expanduser() for path in paths]
        files = list({file.resolve(): file for path in paths for file in _files(path)}.values())
        digest, characters = hashlib.sha256(), 0
        for piece in _pieces(files, LONGEST_PIECE):
            digest.update(b"\0" * piece.first + piece.text.encode())
            characters += len(piece.text)
        if not characters:
            raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
        return cls(files, characters, digest.hexdigest())

    def pieces(self, size: int = LONGEST_PIECE) -> Iterator[Piece]:
        return _pieces(self.files, size)


@dataclass(frozen=True)
class Texts:
    """Documents that are already in memory."""

    documents: list[str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(f"\0{text}" for text in self.documents).encode()).hexdigest()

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


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}.")
    files = []
    for child in sorted(path.iterdir()):
        loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        if not child.name.startswith(".") and child.name != "__MACOSX" and not loops:
            files += _files(child)
    return files


def _pieces(files: list[Path], size: int) -> Iterator[Piece]:
    for file in files:
        yield from cut(_blocks(file), size)


def _blocks(path: Path) -> Iterator[str]:
    """A file's text, without a byte-order mark and with every line end as LF."""
    if path.suffix.lower() in _RECORD_FORMATS:
        raise UserError(
            f"{path} holds records, but --data takes plain text. Save the text as .txt files, or "
            "name the folder in data.dataset."
        )
    with path.open("rb") as raw:
        head = raw.read(4)
    encoding = next((name for marks, name in _ENCODINGS.items() if head.startswith(marks)), None)
    line = 1
    # Undecodable bytes become lone surrogates, which lets the error name their line.
    errors = "strict" if encoding else "surrogateescape"
    try:
        with path.open(encoding=encoding or "utf-8-sig", errors=errors) as file:
            while block := file.read(LONGEST_PIECE):
                if bad := re.search("[\0\udc80-\udcff]", block):
                    line += block.count("\n", 0, bad.start())
                    raise UserError(
                        f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8, or move it "
                        "out of the data."
                    )
                line += block.count("\n")
                yield block
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding}: {error}. Save it as UTF-8.") from None
