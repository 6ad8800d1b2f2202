"""CCQ on moments that fade as the memory does.

Such moments are a memory of gated linear attention whose values are the keys. So `gla` does the
work, on any backend. Shapes are those of `ccq`.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops import checks
from lengthwise.ops.backends.dispatch import BackendName
from lengthwise.ops.gla import gla
from lengthwise.ops.layers import unit
from lengthwise.ops.packing import keep
from lengthwise.ops.precision import no_autocast, widen
from lengthwise.ops.stepping import run_step


@dataclass(frozen=True, eq=False)
class FadingMoments:
    """Sums over the unit keys of N sequences. A key's weight w is what the decay has left of it."""

    second: Tensor  # Σ w k kᵀ, [N, H, K, K]
    first: Tensor  # Σ w k, and then Σ w: [N, H, 1, K + 1]


torch.export.register_dataclass(FadingMoments, serialized_type_name="lengthwise.ops.FadingMoments")


def fading_ccq(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    strength: Tensor,
    *,
    centered: bool = True,
    steps: int = 1,
    initial_state: FadingMoments | None = None,
    output_final_state: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: BackendName | None = None,
) -> tuple[Tensor, FadingMoments | None]:
    """`ccq` with weighted means. Each token multiplies the weights of the earlier keys by exp(g).

    Args:
        g: Log decay, at most 0. ``[B, T, H]``. With zeros, the result is that of `ccq`.
        q, k, strength, centered, steps, initial_state, output_final_state, mask, cu_seqlens,
            backend: As in `ccq`.
    """
    by_head = checks.cleaning_inputs(q, k, strength, centered, steps, mask, "BT")
    checks.tensor("g", g, by_head, checks.FLOATS, q.device)
    second_before, first_before = (None, None) if initial_state is None else _sums(initial_state)

    def read(
        query: Tensor, keys: Tensor, values: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return gla(
            query,
            keys,
            values,
            g,
            scale=1.0,
            initial_state=state,
            output_final_state=output_final_state,
            mask=mask,
            cu_seqlens=cu_seqlens,
            backend=backend,
        )

    with no_autocast(q):
        x, k = (unit(widen(keep(part, mask)), backend) for part in (q, k))
        strength = widen(keep(strength, mask)).to(x.dtype)[..., None]
        ones = torch.ones_like(k[..., :1])
        sums, first = read(ones, ones, F.pad(k, (0, 1), value=1), first_before)
        total = sums[..., -1:]
        if mask is not None:
            total = torch.where(mask[..., None, None], total, 1)  # A pad reads zeros.
        mean = sums[..., :-1] / total
        for _ in range(steps):
            weighted, second = read(x, k, k, second_before)
            slope = weighted / total
            if centered:
                slope = slope - mean * (mean * x).sum(-1, keepdim=True)
            x = x - strength * slope
    if second is None or first is None:
        return x.to(q.dtype), None
    return x.to(q.dtype), FadingMoments(second, first)


def fading_ccq_step(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    strength: Tensor,
    moments: FadingMoments,
    *,
    centered: bool = True,
    steps: int = 1,
    mask: Tensor | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """One token of `fading_ccq`, with no T axis. It updates `moments` in place, as `ccq_step`."""
    by_head = checks.cleaning_inputs(q, k, strength, centered, steps, mask, "B")
    checks.tensor("g", g, by_head, checks.FLOATS, q.device)
    for tensor in _sums(moments):
        checks.writable("moments", tensor)

    def step() -> Tensor:
        clean, after = fading_ccq(
            *(x[:, None] for x in (q, k, g, strength)),
            centered=centered,
            steps=steps,
            initial_state=moments,
            output_final_state=True,
            mask=None if mask is None else mask[:, None],
            backend=backend,
        )
        for old, new in zip(_sums(moments), _sums(after), strict=True):
            old.copy_(new)
        return clean[:, 0]

    return run_step(step, q, k, g, strength)


def _sums(moments: object) -> tuple[Tensor, Tensor]:
    if not isinstance(moments, FadingMoments):
        raise TypeError(f"the state must be FadingMoments, got {type(moments).__name__}")
    return moments.second, moments.first
