"""A mixer's state: tensors, within any nesting of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

# The metadata of a field that contains only spare memory. A mapped state has None there.
SCRATCH = "scratch"


def map_tensors(
    function: Callable[..., Tensor], state: Any, *others: Any, skip: type | None = None
) -> Any:
    """A new state, with `function` applied to each tensor and to its like in each of `others`.

    A part of exactly the type `skip` is shared with the old state.
    """
    if isinstance(state, Tensor):
        return function(state, *others)
    if state is None or isinstance(state, int | float | str) or type(state) is skip:
        return state
    mapped_part = partial(map_tensors, function, skip=skip)
    if isinstance(state, tuple | list):
        parts = [mapped_part(*same) for same in zip(state, *others, strict=True)]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    if isinstance(state, dict):
        return {key: mapped_part(state[key], *(x[key] for x in others)) for key in state}
    if dataclasses.is_dataclass(state):
        mapped = copy.copy(state)
        for field in dataclasses.fields(state):
            same = (getattr(x, field.name) for x in (state, *others))
            value = None if field.metadata.get(SCRATCH) else mapped_part(*same)
            object.__setattr__(mapped, field.name, value)
        return mapped
    raise TypeError(
        f"A state cannot contain a {type(state).__name__}: keep its tensors in a NamedTuple, a "
        "dataclass, a tuple, a list or a dict"
    )


def sequence(state: Any, n: int) -> Any:
    """A view of the nth sequence, as a batch of one."""
    return map_tensors(lambda x: x[n : n + 1], state)


def token_range(tensors: Any, start: int, end: int) -> Any:
    """A view of some tokens, of tensors that are [B, T, ...]."""
    return map_tensors(lambda x: x[:, start:end], tensors)


def concatenate_states(states: list[Any]) -> Any:
    return map_tensors(lambda *rows: torch.cat(rows), *states)


def iter_tensors(state: Any) -> Iterator[Tensor]:
    """In the order of `map_tensors`."""
    if isinstance(state, Tensor):
        yield state
        return
    if isinstance(state, dict):
        state = list(state.values())
    elif dataclasses.is_dataclass(state):
        fields = dataclasses.fields(state)
        state = [getattr(state, field.name) for field in fields if not field.metadata.get(SCRATCH)]
    if isinstance(state, tuple | list):
        for part in state:
            yield from iter_tensors(part)


def tensors_of(state: Any) -> list[Tensor]:
    return list(iter_tensors(state))
