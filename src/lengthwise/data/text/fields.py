"""Which field of a file's rows contains the text, and how a conversation becomes text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lengthwise.errors import Change, UserError, suggest
from lengthwise.textio import read_text

USUAL_COLUMNS = ("text", "content", "body", "document")
SAMPLE_ROWS = 256  # that a guess rests on
LONGEST_LABEL = 64  # characters: a longer string is text even without a space
TURN_FIELDS = [("role", "content"), ("from", "value")]
# What else a turn may say, before its content and after it.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALL_FIELDS = ("refusal", "tool_calls", "function_call")
MEDIA = ("image", "audio", "video", "file", "document")  # in the types of parts that have no text


class Row(NamedTuple):
    where: str
    field: str | None
    value: object


@dataclass(frozen=True)
class Reading:
    """What settles a file that could be read in several ways."""

    column: str | None = None
    encoding: str | None = None
    section: str = "data."  # what stands before the names of those two settings
    whole_turns: bool = True  # Older runs read only the text in the content of a chat's turns.

    def text(self, path: Path, *, lines: bool) -> Iterator[str]:
        return read_text(path, lines=lines, named=self.encoding, setting=f"{self.section}encoding")

    def choose(self, names: Sequence[str], strings: Sequence[str], where: str) -> int:
        """The position of the text among a row's names. `strings` are those that could be it."""
        wanted = [plain(self.column)] if self.column else USUAL_COLUMNS
        found = [i for i, name in enumerate(names) if plain(name) in wanted]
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
            f"{where} does not show which column is the text, of: {choices}. Name it with ",
            Change(f"{self.section}column", "NAME"),
            ", or put the columns' names first.",
        )

    def field_of(self, objects: list[dict[str, object]], where: str) -> str:
        """A usual name in the first object settles it. Otherwise all of them count."""
        names = list(objects[0])
        if self.column or not any(plain(name) in USUAL_COLUMNS for name in names):
            names = list(dict.fromkeys(name for row in objects for name in row))
        return names[self.choose(names, likely_text(objects), where)]


def plain(name: str) -> str:
    return name.strip().casefold()


def likely_text(rows: Sequence[dict[str, object]]) -> list[str]:
    """The fields that could be the text of these rows. One alone is a safe guess."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row[name] for row in rows if row.get(name) is not None] for name in names}
    chats = [
        name
        for name, values in columns.items()
        if any(values) and all(conversation(v) is not None for v in values)
    ]
    if chats:
        return chats
    strings = [name for name, values in columns.items() if any(isinstance(v, str) for v in values)]
    if len(strings) != 1:
        return strings
    # Beside text that is nested, or beside numbers, the only string is usually an id.
    own = list(_strings(columns[strings[0]]))
    most = 2 * sum(map(len, own)) > sum(map(len, _strings([list(row.values()) for row in rows])))
    worded = any(
        len(text.split()) > 1 or not text.isascii() or len(text) > LONGEST_LABEL for text in own
    )
    return strings if len(names) == 1 or (most and worded) else []


def text_of(value: object, where: str, whole_turns: bool) -> str:
    """Empty for a null."""
    text = value if isinstance(value, str | None) else conversation(value, whole_turns)
    if text is None and value is not None:
        raise UserError(f"{where} has {value!r:.40} where its text should be.")
    return text or ""


def conversation(value: object, whole_turns: bool = True) -> str | None:
    """A list of turns as "role: content", with a blank line between. None for anything else."""
    if not isinstance(value, list):
        return None
    turns = [_turn(_as_mapping(turn), whole_turns) for turn in value]
    return None if None in turns else "\n\n".join(filter(None, turns))


def _turn(turn: dict[str, object], whole: bool) -> str | None:
    """Its reasoning, its content and each call of a tool, on lines of their own."""
    reasoning = _items(turn, REASONING_FIELDS) if whole else []
    calls = _items(turn, CALL_FIELDS) if whole else []
    for role_field, content_field in TURN_FIELDS:
        role, content = turn.get(role_field), turn.get(content_field)
        if isinstance(role, str) and (content_field in turn or calls):
            words = "".join(_part(part, whole) for part in _listed(content))
            return f"{role}: " + "\n".join(filter(None, [*reasoning, words, *calls]))
    return None


def _items(turn: dict[str, object], names: Sequence[str]) -> list[str]:
    return [_as_json(item) for name in names for item in _listed(turn.get(name))]


def _part(part: object, whole: bool) -> str:
    """Text as it is, nothing for a picture, and JSON for the rest, such as a tool's result."""
    if isinstance(part, str):
        return part
    fields = _as_mapping(part)
    kind, text = str(fields.get("type")), fields.get("text")
    if isinstance(text, str) and (text or "text" in kind):
        return text
    return _as_json(part) if whole and not any(medium in kind for medium in MEDIA) else ""


def _listed(value: object) -> list[object]:
    if value in (None, ""):
        return []
    return value if isinstance(value, list) else [value]


def _as_json(value: object) -> str:
    """Keys are sorted and nulls dropped, as Parquet gives each row the fields of all rows."""

    def cleaned(node: object) -> object:
        if isinstance(node, list):
            return [cleaned(item) for item in node]
        if isinstance(node, tuple | dict):
            return {key: cleaned(item) for key, item in dict(node).items() if item is not None}
        return node

    if isinstance(value, str):
        return value
    return json.dumps(cleaned(value), ensure_ascii=False, sort_keys=True, default=str)


def _as_mapping(value: object) -> dict[str, object]:
    """A JSON object is read as a tuple of pairs."""
    return dict(value) if isinstance(value, tuple | dict) else {}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value if isinstance(value, list) else _as_mapping(value).values():
        yield from _strings(part)
