"""Rotary positions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lengthwise.ops.precision import state_dtype, widen


def rotate(q: Tensor, k: Tensor, positions: Tensor, theta: float) -> tuple[Tensor, Tensor]:
    """`Rotary` on all channels."""
    return Rotary(q.shape[-1], theta)(q, k, positions)


@dataclass(frozen=True)
class Rotary:
    """Turns channels i and i + size/2 together, by position · theta^(−2i/size) / factors[i].

    The turned channels are multiplied by `gain`. Those from `size` on stay as they are.
    """

    size: int
    theta: float
    factors: tuple[float, ...] | None = None
    gain: float = 1.0

    def __post_init__(self) -> None:
        if self.factors is None:
            return
        if len(self.factors) != self.size // 2 or not all(factor > 0 for factor in self.factors):
            raise ValueError(f"rope_factors must be {self.size // 2} positive numbers")

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        half = self.size // 2
        # In fp32 the angle at position 100,000 would be off by 0.004. MPS has no fp64.
        dtype = torch.float32 if q.device.type == "mps" else torch.float64
        frequencies = self.theta ** -(torch.arange(half, device=q.device, dtype=dtype) / half)
        if self.factors is not None:
            factors = torch.tensor(self.factors, dtype=dtype, device="cpu")
            frequencies = frequencies / factors.to(q.device, non_blocking=True)
        angles = positions[:, :, None, None] * frequencies
        cos, sin = ((self.gain * x).to(state_dtype(q.dtype)) for x in (angles.cos(), angles.sin()))
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        def turn(x: Tensor) -> Tensor:
            if x.shape[-1] > self.size:
                return torch.cat([turn(x[..., : self.size]), x[..., self.size :]], -1)
            wide = widen(x)
            return torch.addcmul(wide * cos, wide.roll(half, -1), sin).to(x.dtype)

        return turn(q), turn(k)
