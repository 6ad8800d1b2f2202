"""Which field of a file's rows holds the text, and how a conversation becomes text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lengthwise.data.text import characters
from lengthwise.errors import UserError, suggest

USUAL_COLUMNS = ("text", "content", "body", "document")
SAMPLE_ROWS = 256  # that a guess rests on
LONGEST_LABEL = 64  # characters: a longer string is text even without a space
TURN_FIELDS = [("role", "content"), ("from", "value")]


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

    def text(self, path: Path, *, lines: bool) -> Iterator[str]:
        return characters.read_text(path, self.encoding, f"{self.section}encoding", lines=lines)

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
            f"{where} does not show which column is the text, of: {choices}. "
            f"Name it with `{self.section}column=NAME`, or put the columns' names first."
        )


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


def text_of(value: object, where: str) -> str:
    """Empty for a null."""
    text = value if isinstance(value, str | None) else conversation(value)
    if text is None and value is not None:
        raise UserError(f"{where} holds {value!r:.40} where its text should be.")
    return text or ""


def conversation(value: object) -> str | None:
    """A list of turns as "role: content", with a blank line between. None for anything else."""
    if not isinstance(value, list):
        return None
    turns = []
    for turn in map(as_mapping, value):
        fields = next((pair for pair in TURN_FIELDS if pair[0] in turn and pair[1] in turn), None)
        if fields is None:
            return None
        role, content = turn[fields[0]], turn[fields[1]] or ""
        if isinstance(content, list):  # It has parts, of which some may be pictures.
            content = "".join(str(as_mapping(part).get("text") or "") for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            return None
        turns.append(f"{role}: {content}")
    return "\n\n".join(turns)


def as_mapping(value: object) -> dict[str, object]:
    """A JSON object is read as a tuple of pairs."""
    return dict(value) if isinstance(value, tuple | dict) else {}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value if isinstance(value, list) else as_mapping(value).values():
        yield from _strings(part)
