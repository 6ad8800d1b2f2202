"""Checkpoints: ``step-<n>/`` with model.safetensors, optimizer.safetensors and state.json."""

import dataclasses
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lengthwise.errors import UserError, check_version
from lengthwise.files import file_digest, new_folder, read_json, write_json
from lengthwise.progress import note
from lengthwise.train import ranks, sharding
from lengthwise.train.optimizer import Optimizer
from lengthwise.train.plan import Position

FORMAT_VERSION = 2
KEPT = 2
WEIGHTS, MOMENTS, STATE = "model.safetensors", "optimizer.safetensors", "state.json"
CARRIED = "carried.safetensors"  # with state passing: where each row ended


def save(
    folder: Path, optimizer: Optimizer, position: Position, data: str, carried: list[Tensor]
) -> None:
    """Every rank calls it, and one writes whole tensors. So any number of ranks can resume."""
    path, writes = folder / f"step-{position.step:08d}", ranks.is_main()
    parts = (WEIGHTS, optimizer.parameters), (MOMENTS, optimizer.state())
    files = {name: sharding.collect(tensors, writes) for name, tensors in parts}
    if not writes:
        return
    if carried:
        files[CARRIED] = {str(n): x.contiguous() for n, x in enumerate(carried)}
    if not all(x.isfinite().all() for tensors in files.values() for x in tensors.values()):
        raise not_finite("A weight or its momentum", position.step)
    with new_folder(path) as draft:
        for name, tensors in files.items():
            try:
                save_file(tensors, draft / name)
            except SafetensorError as error:
                raise OSError(f"Cannot write the checkpoint {path}: {error}") from None
        state = {
            "version": FORMAT_VERSION,
            "position": dataclasses.asdict(position),
            "data": data,
            "sha256": {name: file_digest(draft / name) for name in files},
        }
        write_json(draft / STATE, state)
    for old in [other for other in _newest_first(folder) if other.name <= path.name][KEPT:]:
        shutil.rmtree(old)


def not_finite(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}. The checkpoints are intact. Lower the learning "
        "rate, and train into another `out`."
    )


def restore(folder: Path, optimizer: Optimizer) -> tuple[Position, list[Tensor]]:
    """Load the newest whole checkpoint, if there is any, into the parameters and moments.

    Returns where it stands, and its carried states.
    """
    paths = _newest_first(folder)
    for path in paths:
        if (position := _verified(path)) is None:
            note(f"The checkpoint {path} is damaged, and is passed over.")
            continue
        weights, parameters = load_file(path / WEIGHTS), optimizer.parameters
        if {k: x.shape for k, x in weights.items()} != {k: x.shape for k, x in parameters.items()}:
            raise UserError(f"The checkpoint {path} belongs to another model than the recipe's.")
        with torch.no_grad():
            for name, parameter in parameters.items():
                parameter.copy_(sharding.sliced(weights[name], parameter))
        optimizer.load(load_file(path / MOMENTS))
        carried = load_file(path / CARRIED) if (path / CARRIED).is_file() else {}
        return position, [carried[str(n)] for n in range(len(carried))]
    if paths:
        raise UserError(f"Every checkpoint is damaged. Delete {folder} to train from the start.")
    return Position(), []


def origin(folder: Path) -> dict[str, str]:
    """What the checkpoints say that their run trained on. Version 1 has no other record."""
    for path in _newest_first(folder):
        with suppress(OSError, UserError, KeyError):
            return {"data": read_json(path / STATE)["data"]}
    return {}


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"), reverse=True)


def _verified(path: Path) -> Position | None:
    try:
        state: dict[str, Any] = read_json(path / STATE)
    except (OSError, UserError):
        return None
    check_version(state.get("version"), FORMAT_VERSION, path)
    try:
        whole = all(
            state["sha256"][name] == file_digest(path / name)
            for name in {WEIGHTS, MOMENTS, *state["sha256"].keys() & {CARRIED}}
        )
        return Position(**state["position"]) if whole else None
    except (OSError, KeyError, TypeError, AttributeError):
        return None
