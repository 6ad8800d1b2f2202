"""The entries of a config's layer list."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from pydantic import Field, PositiveInt

from lengthwise.config.settings import Settings, validate
from lengthwise.errors import UserError
from lengthwise.models import init_options
from lengthwise.models.mixers import MIXERS, BlockEntry, entry_type, keywords
from lengthwise.nn import Attention
from lengthwise.nn.init import INIT_STD
from lengthwise.nn.mixer import Mixer
from lengthwise.nn.options import IdleOption

MOST_BLOCKS = 1024

Entry = dict[str, Any]


class ParallelEntry(Settings):
    parallel: list[list[Any]] = Field(min_length=2)
    repeat: PositiveInt = 1
    # As in a block, but around the sum. Falcon-H1 has the first three.
    norm: bool = False
    residual: bool = False
    mlp: bool = False
    mlp_bias: bool = False


def build_mixer(
    entry: Entry, hidden_size: int, norm_eps: float, init_std: float = INIT_STD
) -> Mixer[Any]:
    kind = MIXERS.find(entry["mixer"])
    options = {key: value for key, value in entry.items() if key not in BlockEntry.model_fields}
    if (memory := memory_of(entry)) is not None:
        options["memory"] = {**memory, "mixer": MIXERS.find(memory["mixer"])}
    shared = {"norm_eps": norm_eps, "init_std": init_std}
    options |= {key: value for key, value in shared.items() if key in keywords(kind)}
    try:
        return kind(hidden_size, **options)
    except (RuntimeError, TypeError):
        if is_ours(entry) or torch.get_default_device().type != "meta":
            raise
    with torch.device("cpu"):  # A user's constructor may read values, which meta lacks.
        return kind(hidden_size, **options)


def is_ours(entry: Entry) -> bool:
    return mixer_names([entry]) <= MIXERS.ours.keys()


def memory_of(entry: Entry) -> Entry | None:
    """The entry of an attention layer's memory."""
    has_one = entry.get("memory") is not None and issubclass(MIXERS.find(entry["mixer"]), Attention)
    return entry["memory"] if has_one else None


def mixer_names(layers: Sequence[Entry]) -> set[str]:
    """Those of the blocks and of their memories."""
    entries = [own for entry in blocks(layers) for own in (entry, memory_of(entry))]
    return {entry["mixer"] for entry in filter(None, entries)}


def check_mixer_options(entry: object, where: str) -> Entry:
    """For a mixer that has no block of its own: its name, and the options that were given."""
    if not isinstance(entry, Mapping) or "mixer" not in entry:
        raise UserError(f"{where} must be a mapping with `mixer`, got {entry!r}.")
    if of_a_block := sorted(entry.keys() & BlockEntry.model_fields.keys() - {"mixer"}):
        raise UserError(f"{where}.{of_a_block[0]} is an option of a block, and this is no block.")
    kind = MIXERS.find(entry["mixer"], f"{where}.mixer")
    if kind.is_attention:
        raise UserError(f"{where}.mixer must be a recurrent mixer, got {entry['mixer']!r}.")
    return validate(entry_type(kind), entry, where).model_dump(exclude_unset=True)


def check_layers(layers: object, hidden_size: int, where: str = "layers") -> list[Entry]:
    """A checked copy of a layer list, holding the keys that were given."""
    if not isinstance(layers, list | tuple) or not layers:
        raise UserError(f"{where} must be a list of at least one layer, got {layers!r}.")
    checked, count = [], 0
    for i, entry in enumerate(layers):
        checked.append(_check_entry(entry, hidden_size, f"{where}.{i}"))
        count += _count(checked[-1])
        if count > MOST_BLOCKS:
            raise UserError(f"{where} has over {MOST_BLOCKS:,} blocks, with its repeats.")
    return checked


def without_idle_options(layers: Any, hidden_size: int) -> Any:
    """A stored layer list, less the options that cannot act, which earlier releases accepted.

    Every other fault is left for `check_layers` to report.
    """
    if not isinstance(layers, list):
        return layers
    return [_without_idle_options(entry, hidden_size) for entry in deepcopy(layers)]


def _without_idle_options(entry: Any, hidden_size: int) -> Any:
    if isinstance(entry, dict) and isinstance(entry.get("parallel"), list):
        stacks = [without_idle_options(stack, hidden_size) for stack in entry["parallel"]]
        return {**entry, "parallel": stacks}
    try:
        _check_entry(entry, hidden_size, "layers")
    except UserError as error:
        if isinstance(error.__cause__, IdleOption):
            *parents, name = error.__cause__.path
            options = reduce(getitem, parents, entry)
            if name in options:
                del options[name]
                return _without_idle_options(entry, hidden_size)
    return entry


def _count(entry: Entry) -> int:
    inner = [_count(part) for stack in entry.get("parallel", []) for part in stack]
    return int(entry.get("repeat", 1)) * (sum(inner) or 1)


def _check_entry(entry: object, hidden_size: int, where: str) -> Entry:
    if isinstance(entry, Mapping) and "parallel" in entry:
        given = validate(ParallelEntry, entry, where)
        if given.mlp_bias and not given.mlp:
            raise UserError(f"{where}.mlp_bias has no effect without an MLP.")
        stacks = enumerate(given.parallel)
        checked = [check_layers(stack, hidden_size, f"{where}.parallel.{i}") for i, stack in stacks]
        return {"parallel": checked, **given.model_dump(exclude_unset=True, exclude={"parallel"})}
    if not isinstance(entry, Mapping) or "mixer" not in entry:
        raise UserError(f"{where} must be a mapping with `mixer` or `parallel`, got {entry!r}.")
    kind = MIXERS.find(entry["mixer"], f"{where}.mixer")
    block = validate(entry_type(kind), entry, where).model_dump(exclude_unset=True)
    if memory_of(block) is not None:
        block["memory"] = check_mixer_options(block["memory"], f"{where}.memory")
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            mixer = build_mixer(block, hidden_size, 1e-6)
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from error
    except (RuntimeError, TypeError, OverflowError):
        if not is_ours(block):
            raise
        raise UserError(f"{where} is too large for any tensor.") from None
    if block.get("zero_init") and not (block.get("residual", True) and mixer.output_parameters()):
        raise UserError(
            f"{where}.zero_init needs a residual path and an output projection. A mixer names "
            f"that in output_name, which is {mixer.output_name!r} here."
        )
    init_options.check(block, mixer, where)
    if block.get("mlp_bias") and not block.get("mlp", True):
        raise UserError(f"{where}.mlp_bias has no effect without an MLP.")
    return block


def unrolled(layers: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in layers for _ in range(entry.get("repeat", 1))]


def expanded(layers: Sequence[Entry]) -> list[Entry]:
    """A copy in which every block has an entry of its own."""
    copies = [deepcopy(entry) for entry in unrolled(layers)]
    for entry in copies:
        entry.pop("repeat", None)
        if "parallel" in entry:
            entry["parallel"] = [expanded(stack) for stack in entry["parallel"]]
    return copies


def rolled(layers: Sequence[Entry]) -> list[Entry]:
    """With each run of equal entries as one that repeats."""
    runs = [(entry, len(list(same))) for entry, same in groupby(layers)]
    return [dict(entry) if count == 1 else {**entry, "repeat": count} for entry, count in runs]


def has_mlp(layers: Sequence[Entry]) -> bool:
    return any(
        entry.get("mlp", "parallel" not in entry) or any(map(has_mlp, entry.get("parallel", [])))
        for entry in layers
    )


def blocks(layers: Sequence[Entry]) -> Iterator[Entry]:
    """The entry of every block, in the order of the model's modules."""
    for entry in unrolled(layers):
        if "parallel" in entry:
            for stack in entry["parallel"]:
                yield from blocks(stack)
        else:
            yield entry
