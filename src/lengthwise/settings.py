"""Typed settings, their error messages, and changes to them as ``key.path=value``."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from lengthwise.errors import UserError, suggest


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="wrap")
    @classmethod
    def _a_flag_is_no_number(cls, given: object, check: Callable[[object], Self]) -> Self:
        """YAML reads yes, on and true as flags, and pydantic would take them for 1."""
        settings = check(given)
        for key, value in given.items() if isinstance(given, Mapping) else ():
            if isinstance(value, bool) and not isinstance(getattr(settings, key), bool):
                raise ValueError(f"{key} takes a number, got {value}.")
        return settings


S = TypeVar("S", bound=Settings)

# One path may stand for a list of one.
Paths = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def validate(kind: type[S], values: object, where: str = "") -> S:
    """Build settings, or raise one message that names the key at fault."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and every other branch of a union fail.
        details = min(
            error.errors(), key=lambda e: (e["type"] != "extra_forbidden", -len(e["loc"]))
        )
        raise UserError(_explain(kind, values, details, where)) from None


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
        return f"{key}: {cause}" if key and not isinstance(cause, UserError) else str(cause)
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
    schema = kind.model_json_schema()

    def branches(node: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in node:
            return branches(schema["$defs"][node["$ref"].rpartition("/")[2]])
        options = node.get("anyOf") or node.get("oneOf")
        return [leaf for option in options for leaf in branches(option)] if options else [node]

    nodes = branches(schema)
    for step in path:
        children = (node.get("items") or node.get("properties", {}).get(step) for node in nodes)
        nodes = [leaf for child in children if child for leaf in branches(child)]
    return list(dict.fromkeys(key for node in nodes for key in node.get("properties", {})))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is repeated"
                    raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
                seen.add(key.value)
        return node


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set takes KEY=VALUE, got {assignment!r}.")
        changes[key.strip()] = parse_yaml(value, f"The value of --set {key}")
    return changes


def apply_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each dotted key set. A number in a key is a position in a list."""
    root = deepcopy(dict(values))
    for key, value in changes.items():
        node: Any = root
        *parents, last = key.split(".")
        for step in parents:
            slot = _slot(node, step, key)
            child = node[slot] if isinstance(node, list) else node.get(slot)
            # True is short for an option's defaults, as in `ccq: true`.
            node[slot] = {} if child is None or isinstance(child, bool) else child
            node = node[slot]
        node[_slot(node, last, key)] = deepcopy(value)
    return root


def _slot(node: object, step: str, key: str) -> Any:
    if isinstance(node, dict):
        return step
    if not isinstance(node, list):
        raise UserError(f"Cannot set {key}: {step!r} would be inside the value {node!r}.")
    if not step.isdecimal() or int(step) >= len(node):
        raise UserError(f"Cannot set {key}: {step!r} must be a position below {len(node)}.")
    return int(step)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key. Anything else, a list included, is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    return merged


def differences(a: Any, b: Any, key: str = "") -> list[str]:
    """Each dotted key at which two trees differ, with both values."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        steps = {**a, **b}
        return [d for s in steps for d in differences(a.get(s), b.get(s), f"{key}.{s}".lstrip("."))]
    return [] if a == b else [f"{key}: {a!r} -> {b!r}"]
