"""The entries of a config's layer list. A mixer's options are the keywords of its constructor."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, get_type_hints

import torch
from pydantic import Field, PositiveInt, create_model

from lengthwise import nn
from lengthwise.errors import UserError, suggest
from lengthwise.nn.mixer import Mixer
from lengthwise.settings import Settings, validate

MIXERS: dict[str, type[Mixer[Any]]] = {
    "attention": nn.Attention,
    "gated_deltanet": nn.GatedDeltaNet,
    "gla": nn.GatedLinearAttention,
    "lstm": nn.LSTM,
    "mamba2": nn.Mamba2,
}

# The model gives these to every mixer that takes them.
SHARED = ("hidden_size", "norm_eps")

MOST_BLOCKS = 1024

Entry = dict[str, Any]


class BlockEntry(Settings):
    mixer: str
    repeat: PositiveInt = 1
    mlp: bool = True
    residual: bool = True  # whether the mixer's output is added to its input, or replaces it
    norm: bool = True  # whether the mixer's input is normalised
    zero_init: bool = False  # whether the output projections start at zero


class ParallelEntry(Settings):
    parallel: list[list[Any]] = Field(min_length=2)
    repeat: PositiveInt = 1


@cache
def _entry_type(mixer: str) -> type[BlockEntry]:
    constructor = MIXERS[mixer]
    hints = get_type_hints(constructor.__init__)
    options: dict[str, Any] = {
        name: (hints[name], parameter.default)
        for name, parameter in inspect.signature(constructor).parameters.items()
        if name not in SHARED
    }
    return create_model(mixer, __base__=BlockEntry, **options)


def build_mixer(entry: Entry, hidden_size: int, norm_eps: float) -> Mixer[Any]:
    constructor = MIXERS[entry["mixer"]]
    options = {key: value for key, value in entry.items() if key not in BlockEntry.model_fields}
    if "norm_eps" in inspect.signature(constructor).parameters:
        options["norm_eps"] = norm_eps
    return constructor(hidden_size, **options)


def check_layers(layers: object, hidden_size: int, where: str = "layers") -> list[Entry]:
    """A checked copy of a layer list, holding the keys that were given."""
    if not isinstance(layers, list | tuple) or not layers:
        raise UserError(f"{where} must be a list of at least one layer, got {layers!r}.")
    checked, count = [], 0
    for i, entry in enumerate(layers):
        checked.append(_check_entry(entry, hidden_size, f"{where}.{i}"))
        if (count := count + _count(checked[-1])) > MOST_BLOCKS:
            raise UserError(f"{where} has over {MOST_BLOCKS:,} blocks, with its repeats.")
    return checked


def _count(entry: Entry) -> int:
    inner = [_count(part) for stack in entry.get("parallel", []) for part in stack]
    return int(entry.get("repeat", 1)) * (sum(inner) or 1)


def _check_entry(entry: object, hidden_size: int, where: str) -> Entry:
    if isinstance(entry, Mapping) and "parallel" in entry:
        stacks = enumerate(validate(ParallelEntry, entry, where).parallel)
        checked = [check_layers(stack, hidden_size, f"{where}.parallel.{i}") for i, stack in stacks]
        return validate(ParallelEntry, {**entry, "parallel": checked}).model_dump(
            exclude_unset=True
        )
    if not isinstance(entry, Mapping) or "mixer" not in entry:
        raise UserError(f"{where} must be a mapping with `mixer` or `parallel`, got {entry!r}.")
    name = entry["mixer"]
    if not isinstance(name, str) or name not in MIXERS:
        raise UserError(f"{where}.mixer: there is no mixer {name!r}. {suggest(name, MIXERS)}")
    block = validate(_entry_type(name), entry, where).model_dump(exclude_unset=True)
    try:
        with torch.device("meta"):
            mixer = build_mixer(block, hidden_size, 1e-6)
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from None
    except (RuntimeError, TypeError, OverflowError):
        raise UserError(f"{where} is too large for any tensor to hold.") from None
    if block.get("zero_init") and not (
        block.get("residual", True) and hasattr(mixer, mixer.output_name)
    ):
        raise UserError(f"{where}.zero_init needs a residual path and an output projection.")
    return block


def unrolled(layers: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in layers for _ in range(entry.get("repeat", 1))]


def blocks(layers: Sequence[Entry]) -> Iterator[Entry]:
    """The entry of every block, in the order of the model's modules."""
    for entry in unrolled(layers):
        if "parallel" in entry:
            for stack in entry["parallel"]:
                yield from blocks(stack)
        else:
            yield entry
