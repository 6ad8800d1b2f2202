"""Changes to a tree of settings, by dotted key."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from lengthwise.config.yaml_text import DEEPEST
from lengthwise.errors import UserError


def apply_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each dotted key set. A number in a key is a position in a list."""
    root = deepcopy(dict(values))
    for key, value in changes.items():
        node: Any = root
        *parents, last = key.split(".")
        if len(parents) >= DEEPEST:
            raise UserError(f"Cannot set {key:.40}…: a key has at most {DEEPEST} parts.")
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
