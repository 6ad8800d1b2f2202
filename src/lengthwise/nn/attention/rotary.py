"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lengthwise.ops.backends.dispatch import BackendName
from lengthwise.ops.layers import rotate
from lengthwise.ops.precision import state_dtype


@dataclass(frozen=True)
class Rotary:
    """Turns channels i and i + size/2 together, by position · theta^(−2i/size) / factors[i].

    The turned channels are multiplied by `gain`. Those from `size` on stay as they are.
    """

    size: int
    theta: float
    factors: tuple[float, ...] | None
    gain: float

    @classmethod
    def checked(
        cls, head_dim: int, size: int | None, theta: float, factors: list[float] | None, gain: float
    ) -> "Rotary":
        """From the options of `Attention`."""
        if size is None:
            if head_dim % 2:
                raise ValueError(f"head_dim must be even for rotary positions, got {head_dim}")
            size = head_dim
        if size % 2 or not 0 < size <= head_dim:
            raise ValueError(f"rotary_dim must be even and at most {head_dim}, got {size}")
        if not theta > 0:
            raise ValueError(f"rope_theta must be positive, got {theta}")
        if not gain > 0:
            raise ValueError(f"rope_gain must be positive, got {gain}")
        if factors is not None and (len(factors) != size // 2 or not all(x > 0 for x in factors)):
            raise ValueError(f"rope_factors must be {size // 2} positive numbers")
        return cls(size, theta, None if factors is None else tuple(factors), gain)

    def __call__(
        self, q: Tensor, k: Tensor, positions: Tensor, backend: BackendName | None
    ) -> tuple[Tensor, Tensor]:
        cos, sin = self.angles(positions, state_dtype(q.dtype), self.gain)
        return rotate(q, cos, sin, backend), rotate(k, cos, sin, backend)

    def undo(self, x: Tensor, positions: Tensor, backend: BackendName | None) -> Tensor:
        """Turn x, [B, T, H, K], back by so many positions. It keeps its gain."""
        return rotate(x, *self.angles(-positions, state_dtype(x.dtype), 1.0), backend)

    def frequencies(self, device: torch.device) -> Tensor:
        """In radians a token."""
        half = self.size // 2
        # In fp32 the angle at position 100,000 would be off by 0.004. MPS has no fp64.
        dtype = torch.float32 if device.type == "mps" else torch.float64
        frequencies: Tensor = self.theta ** -(torch.arange(half, device=device, dtype=dtype) / half)
        if self.factors is None:
            return frequencies
        factors = torch.tensor(self.factors, dtype=dtype, device="cpu")
        return frequencies / factors.to(device, non_blocking=True)

    def angles(self, positions: Tensor, dtype: torch.dtype, gain: float) -> tuple[Tensor, Tensor]:
        """Their cosines and sines, [B, T, size / 2], times the gain."""
        angles = positions[:, :, None] * self.frequencies(positions.device)
        cos, sin = ((gain * x).to(dtype) for x in (angles.cos(), angles.sin()))
        return cos, sin
