"""The documents in JSON, CSV and Parquet files: one for each row, from its text column."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
from pyarrow import parquet

from lengthwise.data.text import characters
from lengthwise.errors import UserError, first_line, suggest

USUAL_COLUMNS = ("text", "content", "body", "document")
DELIMITERS = ",;\t|"
PARQUET_BATCH = 256  # rows

# An object is read as a tuple of pairs, which keeps a repeated key in sight.
_JSON = json.JSONDecoder(object_pairs_hook=tuple)


@dataclass(frozen=True)
class Reading:
    """What settles a file that could be read in several ways."""

    column: str | None = None
    encoding: str | None = None
    section: str = "data."  # what stands before the names of those two settings

    def text(self, path: Path, *, lines: bool) -> Iterator[str]:
        return characters.read_text(path, self.encoding, f"{self.section}encoding", lines=lines)

    def choose(self, names: Sequence[str], strings: Sequence[str], where: str) -> int:
        """The position of the text among a row's names. `strings` are those that could be it."""
        wanted = [_plain(self.column)] if self.column else USUAL_COLUMNS
        found = [i for i, name in enumerate(names) if _plain(name) in wanted]
        if len(found) > 1 and self.column:
            found = [i for i in found if names[i] == self.column] or found
        if not found and not self.column and len(strings) == 1:
            found = [names.index(strings[0])]
        if len(found) == 1:
            return found[0]
        if self.column and not found:
            raise UserError(f"{where} has no column {self.column!r}. {suggest(self.column, names)}")
        choices = ", ".join(f"{name!r:.40}" for name in [names[i] for i in found] or names[:20])
        raise UserError(
            f"{where} does not show which column is the text, of: {choices}. "
            f"Name it with `{self.section}column=NAME`, or put the columns' names first."
        )


class Row(NamedTuple):
    where: str
    value: object


def is_records(path: Path) -> bool:
    return characters.suffix(path) in _READERS


def read(path: Path, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each row's place and its text, which is empty for a null."""
    for where, value in _READERS[characters.suffix(path)](path, reading):
        if not isinstance(value, str | None):
            raise UserError(f"{where} holds {value!r:.40} where its text should be.")
        if re.search("[\ud800-\udfff]", text := value or ""):
            raise UserError(f"{where} holds half of a surrogate pair, which is no character.")
        yield where, text.replace("\r\n", "\n").replace("\r", "\n")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _json(path: Path, reading: Reading) -> Iterator[Row]:
    column = None
    for where, row in _json_values(path, reading):
        if not isinstance(row, tuple):
            yield Row(where, row)
            continue
        names = [name for name, _ in row]
        # A file's first row settles its column.
        if column is None:
            strings = [name for name, value in row if isinstance(value, str)]
            column = Reading(names[reading.choose(names, strings, where)], None, reading.section)
        yield Row(where, row[column.choose(names, (), where)][1])


def _json_values(path: Path, reading: Reading) -> Iterator[Row]:
    """One value a line, or else one array, which has to fit in memory."""
    lines, first = reading.text(path, lines=True), True
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if not (line := line.lstrip("\ufeff \t")).strip():
            continue
        if first and line.startswith("["):
            items = _parse("".join(chain([line], lines)), path, number)
            yield from (Row(f"{path}, item {n},", item) for n, item in enumerate(items, 1))
        else:
            yield Row(f"{path}, line {number},", _parse(line.rstrip(), path, number))
        first = False


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line, problem = line + error.lineno - 1, error.msg
    except (RecursionError, ValueError) as error:
        problem = first_line(error)
    raise UserError(
        f"{path}, line {line}, is not valid JSON: {problem}. A file holds one object a line, or "
        "one array of them."
    )


def _csv(path: Path, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines, skipped, stated = reading.text(path, lines=True), 0, None
    for header in lines:
        if hint := re.fullmatch(r"sep=(.)\n", header):  # Excel's own first line
            stated = hint[1]
        elif header.strip():
            break
        skipped += 1
    else:
        return
    where = f"{path}, line {skipped + 1},"
    delimiter = stated or _delimiter(header)
    spaced = f"{delimiter} " in header  # Then a space after it is layout, and not text.
    lines = chain([header], lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        # Nothing is guessed here: a first row that is no header would be a lost document.
        names = next(rows)
        column = reading.choose(names, (), where)
        where = f"{path}, line {skipped + rows.line_num + 1},"
        for row in rows:
            if len(row) == len(names):
                yield Row(where, row[column] if len(row) > 1 or row[0].strip() else "")
            elif "".join(row).strip():
                raise UserError(
                    f"{where} has {len(row)} fields, but the header has {len(names)}. A text that "
                    "holds the delimiter or a line end needs double quotes around it."
                )
            where = f"{path}, line {skipped + rows.line_num + 1},"
    except csv.Error as error:
        raise UserError(
            f"{where} is not valid CSV: {error}. A quote inside a quoted text is written twice."
        ) from None


def _delimiter(header: str) -> str:
    """With a single column there is none, so a comma in the text does not split it."""
    outside_quotes = re.sub(r'"[^"]*"', "", header)
    best = max(DELIMITERS, key=outside_quotes.count)
    return best if best in outside_quotes else "\x1f"


def _parquet(path: Path, reading: Reading) -> Iterator[Row]:
    with ExitStack() as stack:
        source = stack.enter_context(characters.open_bytes(path))
        if path.suffix.lower() != characters.suffix(path):  # Parquet is read from its end.
            shutil.copyfileobj(source, unpacked := stack.enter_context(tempfile.TemporaryFile()))
            source = unpacked
        try:
            file = parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            schema = file.schema_arrow
            strings = [field.name for field in schema if "string" in str(field.type)]
            column = schema.names[reading.choose(schema.names, strings, str(path))]
            batches = file.iter_batches(PARQUET_BATCH, columns=[column], use_threads=False)
            values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
            yield from (Row(f"{path}, row {n},", value) for n, value in enumerate(values, 1))
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def _refuse_arrow(path: Path, reading: Reading) -> Iterator[Row]:
    raise UserError(f"{path} is in Arrow's format. Name its folder in data.dataset instead.")


_READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _json),
    **dict.fromkeys([".csv", ".tsv"], _csv),
    **dict.fromkeys([".parquet", ".pq"], _parquet),
    ".arrow": _refuse_arrow,
}
