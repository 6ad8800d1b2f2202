"""A step's tokens, and what the trainer asks of whatever makes them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lengthwise.tokens import IGNORE


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [B, T]
    targets: Tensor  # [B, T]: what each position should predict, or IGNORE
    starts: Tensor | None = None  # [B, T]: true where a document begins
    weights: Tensor | None = None  # [B, T]: how much each target counts, where not all count 1

    @property
    def target_count(self) -> float:
        weights = 1 if self.weights is None else self.weights
        return float(((self.targets != IGNORE) * weights).sum())

    def rows(self, index: Tensor | slice) -> "Batch":
        return replace(self, **{name: x[index] for name, x in vars(self).items() if x is not None})

    def split(self, rows: int) -> list["Batch"]:
        return [self.rows(slice(first, first + rows)) for first in range(0, len(self.inputs), rows)]

    def share(self, rank: int, ranks: int) -> "Batch":
        """One of several equal parts. Sequences with no targets fill up the last ones."""
        if ranks == 1:
            return self
        total = len(self.inputs)
        rows = rows_of_rank(total, rank, ranks)
        own = self.rows(rows % total)
        own.targets[rows >= total] = IGNORE
        return own

    def arguments(self, device: torch.device) -> dict[str, Tensor]:
        """The model's keywords. Sequences with several documents are packed into one."""
        arguments = {"input_ids": self.inputs, "targets": self.targets}
        if self.weights is not None:
            arguments["target_weights"] = self.weights
        arguments = {name: x.to(device) for name, x in arguments.items()}
        if self.starts is not None and self.starts[:, 1:].any():
            starts = self.starts.clone()
            starts[:, 0] = True
            offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
            arguments = {name: x.reshape(1, -1) for name, x in arguments.items()}
            arguments["cu_seqlens"] = offsets  # They stay on the host, which plans the kernels.
        return arguments


def rows_of_rank(total: int, rank: int, ranks: int) -> Tensor:
    """All ranks have as many, so the last ones' numbers may reach `total` and beyond."""
    size = -(-total // ranks)
    return torch.arange(rank * size, (rank + 1) * size)


_PURPOSES = (
    "train",
    "lengths",
    "validation",
    "test",
    "probe",
    "mix",
    "inserts",
    "windows",
    "carry",
    "stored",
)


def generator(purpose: str, seed: int, *counters: int) -> np.random.Generator:
    """An independent random stream for each purpose, seed and tuple of counters."""
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(_PURPOSES.index(purpose), *counters))
    )
