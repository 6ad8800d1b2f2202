"""Typed settings, and their error messages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from lengthwise.errors import UserError, suggest

T = TypeVar("T")

# A setting that may change when a run resumes. It changes no weight, or is a path to something
# that the run knows by its content.
Adjustable = Annotated[T, "adjustable"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="wrap")
    @classmethod
    def _a_boolean_is_no_number(cls, given: object, check: Callable[[object], Self]) -> Self:
        """YAML reads yes, on and true as booleans, and pydantic would take them for 1."""
        settings = check(given)
        if isinstance(given, Mapping):
            for key, value in given.items():
                _refuse_booleans(key, value, getattr(settings, key))
        return settings

    def changed_from_default(self, *names: str) -> list[str]:
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]

    def adjustable(self) -> dict[str, Any]:
        """The `Adjustable` settings at any depth, as `model_dump` takes them for `exclude`."""
        found: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if "adjustable" in field.metadata:
                found[name] = True
            elif isinstance(value, Settings):
                found[name] = value.adjustable()
        return found


class Idle(NamedTuple):
    """A setting that is not at its default, and that other settings leave without effect."""

    key: str  # dotted, from the top of the recipe
    reason: str  # completes "KEY has no effect, because …"
    causes: tuple[str, ...] = ()  # the keys whose values make it so
    dormant: bool = False  # whether a file may contain it, for a caller who changes those keys


def _refuse_booleans(key: str, given: object, taken: object) -> None:
    if isinstance(given, bool) and type(taken) in (int, float):
        raise ValueError(f"{key} takes a number, got {given}.")
    if isinstance(given, list | tuple) and isinstance(taken, list | tuple):
        for pair in zip(given, taken, strict=False):
            _refuse_booleans(key, *pair)
    if isinstance(given, Mapping) and isinstance(taken, Mapping):
        for name, value in given.items():
            _refuse_booleans(f"{key}.{name}", value, taken.get(name))


S = TypeVar("S", bound=Settings)

Length = Annotated[int, Field(gt=0, le=2**24)]
Size = Annotated[int, Field(gt=0, le=2**20)]  # of a width, a vocabulary or a batch

# One path may stand for a list of one.
Paths = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def validate(kind: type[S], values: object, where: str = "") -> S:
    """Build settings, or raise one message that names the key at fault."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        details = max(error.errors(), key=_relevance)
        if isinstance(cause := details.get("ctx", {}).get("error"), UserError):
            raise cause from None
        raise UserError(_explain(kind, values, details, where)) from None


def validate_stored(kind: type[S], values: object, complaint: str) -> S:
    """`validate` for what a file contains. The complaint names the file, and opens the message."""
    try:
        return validate(kind, values)
    except UserError as error:
        raise UserError(f"{complaint} {error}") from None


def _relevance(details: ErrorDetails) -> tuple[bool, int, bool]:
    """A misspelt key also makes the right one missing, and every other branch of a union fail."""
    kind = details["type"]
    return kind == "extra_forbidden", len(details["loc"]), kind == "value_error"


def _explain(kind: type[Settings], values: object, details: ErrorDetails, where: str) -> str:
    path = _keys(values, details["loc"])
    if details["type"] == "missing":
        path.append(str(details["loc"][-1]))
    key = ".".join(filter(None, [where, *path]))
    if details["type"] == "extra_forbidden":
        return f"Unknown setting {key}. {suggest(path[-1], _known(kind, path[:-1]))}"
    if details["type"] == "missing":
        return f"The setting {key} is required."
    if details["type"] == "value_error":
        cause = details["ctx"]["error"]
        return f"{key}: {cause}" if key else str(cause)
    return f"{key or 'settings'}: {details['msg']}, got {details['input']!r:.80}."


def _keys(values: Any, location: Iterable[int | str]) -> list[str]:
    """The steps of pydantic's location that the user wrote; the others name branches of unions."""
    path = []
    for step in location:
        in_list = isinstance(values, list | tuple) and isinstance(step, int)
        if in_list or (isinstance(values, Mapping) and step in values):
            values = values[step]
            path.append(str(step))
    return path


def _known(kind: type[Settings], path: list[str]) -> list[str]:
    """The keys that may stand at a path."""
    if not path:  # A user's annotations need not have a schema.
        return list(kind.model_fields)
    schema = kind.model_json_schema()

    def branches(node: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in node:
            return branches(schema["$defs"][node["$ref"].rpartition("/")[2]])
        options = node.get("anyOf") or node.get("oneOf")
        return [leaf for option in options for leaf in branches(option)] if options else [node]

    def child(node: dict[str, Any], step: str) -> object:
        named = node.get("properties", {}).get(step)
        return named or node.get("items") or node.get("additionalProperties")

    nodes = branches(schema)
    for step in path:
        children = (child(node, step) for node in nodes)
        nodes = [leaf for found in children if isinstance(found, dict) for leaf in branches(found)]
    return list(dict.fromkeys(key for node in nodes for key in node.get("properties", {})))
