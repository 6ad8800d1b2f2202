"""Rotary positions."""

import torch
from torch import Tensor

from lengthwise.ops.precision import state_dtype, widen


def rotate(q: Tensor, k: Tensor, positions: Tensor, theta: float) -> tuple[Tensor, Tensor]:
    """Turn channel i and channel i + K/2 together, by position · theta^(−2i/K)."""
    half = q.shape[-1] // 2
    # In fp32 the angle at position 100,000 would be off by 0.004. MPS has no fp64.
    dtype = torch.float32 if q.device.type == "mps" else torch.float64
    frequencies = theta ** -(torch.arange(half, device=q.device, dtype=dtype) / half)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = (x.to(state_dtype(q.dtype)) for x in (angles.cos(), angles.sin()))
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def turn(x: Tensor) -> Tensor:
        return (widen(x) * cos + widen(x).roll(half, -1) * sin).to(x.dtype)

    return turn(q), turn(k)
