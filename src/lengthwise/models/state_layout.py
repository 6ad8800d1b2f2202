"""A nested state as JSON and a flat list of tensors, and back.

    a tensor                     {"tensor": its index}
    a list, a tuple              {"list": [...]}, {"tuple": [...]}
    a dict                       {"dict": [[key, value], ...]}
    a dataclass, a NamedTuple    {"record": its class's name, "fields": {...}}
    None, a number, a string     itself

A name only picks among the classes that the caller offers. Nothing is imported for it, and no
constructor runs.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lengthwise.nn.attention.paged import PagedCache
from lengthwise.nn.states import SCRATCH, iter_tensors


def flatten(state: Any, tensors: list[Tensor]) -> Any:
    """The layout of a state. Its tensors are appended to `tensors`."""
    if isinstance(state, Tensor):
        tensors.append(state)
        return {"tensor": len(tensors) - 1}
    if state is None or isinstance(state, int | float | str):
        return state
    if type(state) is PagedCache and state.pages:  # Each load would otherwise add a page.
        state = PagedCache((state.joined(),), state.real)
    if is_record(type(state)):
        fields = {name: flatten(part, tensors) for name, part in _parts(state).items()}
        return {"record": type(state).__name__, "fields": fields}
    if isinstance(state, dict):
        return {"dict": [[flatten(x, tensors) for x in pair] for pair in state.items()]}
    if isinstance(state, tuple | list):
        kind = "tuple" if isinstance(state, tuple) else "list"
        return {kind: [flatten(part, tensors) for part in state]}
    raise TypeError(
        f"A state that contains a {type(state).__name__} cannot be saved: keep its tensors in a "
        "NamedTuple, a dataclass, a tuple, a list or a dict"
    )


@dataclasses.dataclass(frozen=True)
class Builder:
    tensors: list[Tensor]
    classes: Mapping[str, type]

    def build(self, layout: Any, like: Any, device: torch.device) -> Any:
        """The state that was flattened. Raises a LookupError if no class fits one of its records.

        `like` is the same part of another state of the model, if that has one. It gives the device,
        and tells apart two classes of one name.
        """
        if not isinstance(layout, dict):
            return layout
        if (example := next(iter_tensors(like), None)) is not None:
            device = example.device
        if "tensor" in layout:
            return self.tensors[layout["tensor"]].to(device, copy=True)  # It is mapped from a file.
        others = _parts(like)
        if "record" in layout:
            name = layout["record"]
            values = {
                key: self.build(part, others.get(key), device)
                for key, part in layout["fields"].items()
            }
            fits = is_record(type(like)) and type(like).__name__ == name
            return _record(type(like) if fits else self.classes[name], values)
        if "dict" in layout:
            pairs = ((self.build(key, None, device), part) for key, part in layout["dict"])
            return {key: self.build(part, others.get(key), device) for key, part in pairs}
        kind = tuple if "tuple" in layout else list
        parts = enumerate(layout[kind.__name__])
        return kind(self.build(part, others.get(i), device) for i, part in parts)


def is_record(kind: object) -> bool:
    if not isinstance(kind, type):
        return False
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def classes_in(state: Any) -> Iterator[type]:
    if is_record(type(state)):
        yield type(state)
    for part in _parts(state).values():
        yield from classes_in(part)


def _parts(state: Any) -> dict[Any, Any]:
    """By their names, keys or indices."""
    if dataclasses.is_dataclass(state):
        fields = (field for field in dataclasses.fields(state) if not field.metadata.get(SCRATCH))
        return {field.name: getattr(state, field.name) for field in fields}
    if isinstance(state, tuple | list):
        return dict(zip(getattr(state, "_fields", range(len(state))), state, strict=True))
    return state if isinstance(state, dict) else {}


def _record(kind: Any, values: dict[str, Any]) -> Any:
    """A field that the class has gained since then takes its default."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        values = {**_defaults(kind), **values}
    else:
        names = list(kind._fields)
        values = {**kind._field_defaults, **values}
    if set(values) != set(names):
        raise LookupError(kind.__name__)
    return _filled(kind, {name: values[name] for name in names})


def _defaults(kind: Any) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.metadata.get(SCRATCH):
            defaults[field.name] = None
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def _filled(kind: type[Any], values: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values.values())
    record = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record
