"""From a file's bytes to its characters: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow

from lengthwise.errors import UserError, first_line

BLOCK = 2**18  # characters

_COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pyarrow.input_stream(path, "zstd")),
}
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar", re.DOTALL)
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
# Undecodable bytes become NUL, which no text holds. That lets the error name their line.
_AS_NUL = "lengthwise.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def suffix(path: Path) -> str:
    """The extension that tells the format: that of a.JSONL.gz is .jsonl."""
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is told by the content, as browsers often unpack a file and keep its name."""
    with path.open("rb") as raw:
        head = raw.read(16)
        raw.seek(0)
        unpack = next((f for magic, f in _DECOMPRESSORS.items() if re.match(magic, head)), None)
        try:
            with raw if unpack is None else unpack(path) as file:
                yield file
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            if getattr(error, "errno", None):  # The system's fault, and not the file's.
                raise
            raise UserError(f"{path} is damaged or cut short: {first_line(error)}") from None


def read_text(path: Path, fallback: str | None, option: str, *, lines: bool) -> Iterator[str]:
    """A file's text in lines or in blocks, with no byte-order mark and every line end as LF.

    Args:
        fallback: The encoding of a file that is in none of Unicode's.
        option: The setting that gives it.
    """
    encoding, line = _encoding(path, fallback), 1
    for part in _decode(path, encoding, lines):
        if (bad := part.find("\0")) >= 0:
            line += part.count("\n", 0, bad)
            raise UserError(
                f"{path}, line {line}, is not {encoding.removesuffix('-sig')} text. Name its "
                f"encoding, as in --set {option}=cp1252, or move it out of the data."
            )
        line += part.count("\n")
        yield part


def _decode(path: Path, encoding: str, lines: bool) -> Iterator[str]:
    with open_bytes(path) as raw:
        file = io.TextIOWrapper(raw, encoding, _AS_NUL)
        yield from file if lines else iter(lambda: file.read(BLOCK), "")


def _encoding(path: Path, fallback: str | None) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    if _ARCHIVE.match(head):
        raise UserError(f"{path} is an archive. Unpack it, or save it as text.")
    for marks, name in _MARKS.items():
        if head.startswith(marks):
            return name
    # UTF-8 goes before the fallback, so that one folder can hold both.
    if fallback and any("\0" in block for block in _decode(path, "utf-8", False)):
        return fallback
    # In unmarked UTF-16, the high byte of a Latin letter, a space or a line end is zero.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
