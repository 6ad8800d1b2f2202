"""Streams the text of a user's file, which may be compressed, and the JSON values in it.

No encoding is guessed. A file is what its byte-order mark says, and without one it is UTF-8.
"""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from lengthwise.errors import Change, UserError, first_line

BLOCK = 2**18  # characters or bytes

_COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_OTHER_ORDER = {"utf-16-le": "utf-16-be", "utf-16-be": "utf-16-le"}
# Undecodable bytes become NUL, which no text contains. That lets the error name their line.
_AS_NUL = "lengthwise.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def suffix(path: Path) -> str:
    """The extension that tells the format: that of a.JSONL.gz is .jsonl."""
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """xopen is not shown the name, as browsers often unpack a file and leave it called .gz."""
    with os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as nameless:
        try:
            with xopen(nameless, "rb", threads=0) as file:
                yield file
        except Exception as error:  # Each decompressor has errors of its own.
            if isinstance(error, UserError | MemoryError) or getattr(error, "errno", None):
                raise
            raise UserError(f"{path} is damaged or cut short: {first_line(error)}") from None


def encoding_of(head: bytes) -> str:
    """Of a text that begins so. Only a mark counts, as nearly any bytes pass for UTF-16."""
    encoding = json.detect_encoding(head)
    return encoding if encoding in _MARKED else "utf-8"


def read_text(
    path: Path, *, lines: bool, named: str | None = None, setting: str | None = None
) -> Iterator[str]:
    """A file's text in lines or in blocks, with no byte-order mark and every line end as LF.

    Args:
        named: The user's encoding, for files that have no mark and are not UTF-8.
        setting: The key that gives it, if there is one.
    """
    with open_bytes(path) as raw:
        buffered = io.BufferedReader(raw, BLOCK)  # type: ignore[type-var]
        head = buffered.peek()
        encoding = encoding_of(head)
        if named and encoding == "utf-8":
            encoding = "utf-8" if _is_utf_8(buffered) else named
            buffered.seek(0)
            _check_byte_order(path, head, encoding)
        file = io.TextIOWrapper(buffered, encoding, _AS_NUL)
        line = 1
        try:
            for part in file if lines else iter(lambda: file.read(BLOCK), ""):
                if "\0" in part:
                    line += part.count("\n", 0, part.index("\0"))
                    raise UnicodeError
                line += part.count("\n")
                yield part
        except UnicodeError:
            raise _not_text(path, line, head, encoding, setting) from None


def _is_utf_8(file: IO[bytes]) -> bool:
    """The first block with more than ASCII decides, so later damage is still refused."""
    for text in codecs.iterdecode(iter(lambda: file.read(BLOCK), b""), "utf-8", _AS_NUL):
        if "\0" in text or not text.isascii():
            return "\0" not in text
    return True


def _check_byte_order(path: Path, head: bytes, encoding: str) -> None:
    """In the wrong order, UTF-16's spaces and line ends read as U+2000 and U+0A00."""
    if other := _OTHER_ORDER.get(codecs.lookup(encoding).name):
        text = head.decode(encoding, "ignore")
        if text.count("\u2000") + text.count("\u0a00") > text.count(" ") + text.count("\n"):
            raise UserError(f"{path} is not {encoding} text. Its byte order is that of {other}.")


def _not_text(path: Path, line: int, head: bytes, encoding: str, setting: str | None) -> UserError:
    """The first bytes only choose the advice."""
    if re.match(rb"PK\x03\x04|.{257}ustar", head, re.DOTALL):
        return UserError(f"{path} is an archive. Unpack it, or save it as text.")
    problem = f"{path}, line {line}, is not {encoding.removesuffix('-sig')} text or contains a NUL."
    if setting is None or encoding in _MARKED:
        return UserError(f"{problem} Fix that line, or save the file again as UTF-8.")
    if b"\0" in head and re.search(rb"[\x01-\x08\x0e-\x1a]", head):
        problem = f"{path} is a binary file, or UTF-16 with no byte-order mark."
    guess: str = json.detect_encoding(head)
    if guess == "utf-8":
        guess = "utf-16-le" if b"\0" in head else "cp1252"
    return UserError(
        f"{problem} If it is text, name its encoding, as in ",
        Change(setting, guess),
        ". If not, move it out of the data, or name only the text, as with '*.txt'.",
    )


def json_values(
    lines: Iterator[str], path: Path, objects: type[Any] = dict
) -> Iterator[tuple[str, Any]]:
    """Each line's place and value. Blank lines are skipped.

    A file may instead be one array, which has to fit in memory. `objects` is given each object's
    pairs.
    """
    decoder = json.JSONDecoder(object_pairs_hook=objects)
    first = True
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        line = line.lstrip("\ufeff \t")
        if not line.strip():
            continue
        if first and line.startswith("["):
            items = _parse(decoder, line + "".join(lines), path, number)
            yield from ((f"{path}, item {n},", item) for n, item in enumerate(items, 1))
        else:
            yield f"{path}, line {number},", _parse(decoder, line.rstrip(), path, number)
        first = False


def _parse(decoder: json.JSONDecoder, text: str, path: Path, line: int) -> Any:
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        problem = error.msg
    except (RecursionError, ValueError) as error:
        problem = first_line(error)
    raise UserError(
        f"{path}, line {line}, is not valid JSON: {problem}. Fix or delete that line. A file has "
        "one object a line, or one array of them."
    )


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with its place."""
    for where, value in json_values(read_text(path, lines=True), path):
        if not isinstance(value, dict):
            raise UserError(f"{where} must contain a JSON object.")
        yield where, value
