"""What the two PyTorch backends share: each supplies only the mathematics for a batch of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lengthwise.ops.moments import PENDING_KEYS, KeyMoments, pack, unpack
from lengthwise.ops.packing import Tensors, count_sequences, keep, run_rows
from lengthwise.ops.precision import state_dtype, unit


@dataclass(frozen=True)
class Portable:
    """A backend made from two functions of [B, T, ...] inputs whose masked tokens are zero.

    `scan(q, k, v, g, beta, state)` returns Sᵀ q for each token, and the final state.
    `moment(q, k, second)` returns (Σ k kᵀ) q for each token, and the final Σ k kᵀ.
    """

    scan: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]]
    moment: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        scale: float,
        state: Tensor | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        def op(inputs: Tensors, states: Tensors, _: Tensor) -> tuple[Tensor, Tensors]:
            q, k, v, g, *beta = inputs
            o, final = self.scan(q, k, v, g, beta[0] if beta else None, states[0])
            return o, [final]

        dtype = state_dtype(q.dtype)
        if state is None:
            sequences = count_sequences(q, cu_seqlens)
            state = q.new_zeros(sequences, v.shape[2], q.shape[3], v.shape[3], dtype=dtype)
        inputs = _per_value_head(q, k, v, g, beta)
        o, (state,) = run_rows(op, inputs, [state], mask, cu_seqlens)
        return (scale * o).to(v.dtype), state if output_final_state else None

    def recurrence_step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        scale: float,
        state: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        dtype = v.dtype
        q, k, v, g, *rest = (keep(x, mask) for x in _per_value_head(q, k, v, g, beta))
        state.mul_(g.exp()[..., None])
        if rest:
            v = rest[0][..., None] * (v - (k[..., None, :] @ state)[..., 0, :])
        state.addcmul_(k[..., None], v[..., None, :])
        return keep(scale * (q[..., None, :] @ state)[..., 0, :], mask).to(dtype)

    def ccq(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        sums: tuple[Tensor, Tensor],
        count: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def op(inputs: Tensors, states: Tensors, real: Tensor) -> tuple[Tensor, Tensors]:
            q, k, strength = unit(inputs[0]), unit(inputs[1]), inputs[2]
            second, first, count = states
            product, second = self.moment(q, k, unpack(second, q.shape[-1]))
            firsts = first[:, None] + k.cumsum(1)
            counts = count[:, None] + real.cumsum(1)
            q_clean = _clean(q, strength, product, firsts, counts, centered)
            return q_clean, [pack(second), firsts[:, -1].clone()]

        q_clean, (second, first) = run_rows(op, [q, k, strength], [*sums, count], mask, cu_seqlens)
        return q_clean.to(q.dtype), second, first

    def ccq_step(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        moments: KeyMoments,
        mask: Tensor | None,
    ) -> Tensor:
        second, first, pending, count = moments._tensors()
        slot = torch.arange(PENDING_KEYS, device=q.device) == (count % PENDING_KEYS)[:, None]
        if mask is not None:
            slot &= mask[:, None]
        pending.copy_(torch.where(slot[:, None, :, None], unit(k)[:, :, None], pending))
        count += slot.any(1)

        all_second, all_first = moments._sums()
        query = unit(q)
        product = (unpack(all_second, q.shape[-1]) @ query[..., None])[..., 0]
        q_clean = _clean(query, strength, product, all_first, count, centered)

        full = slot[:, -1, None, None]
        second.copy_(torch.where(full, all_second, second))
        first.copy_(torch.where(full, all_first, first))
        pending.masked_fill_(full[..., None], 0)
        return keep(q_clean, mask).to(q.dtype)


def _per_value_head(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None
) -> list[Tensor]:
    """The inputs in the state's precision, with q and k repeated for each value head."""
    dtype, group = state_dtype(q.dtype), v.shape[-2] // q.shape[-2]
    q, k = (x.to(dtype).repeat_interleave(group, dim=-2) for x in (q, k))
    return [x.to(dtype) for x in (q, k, v, g, beta) if x is not None]


def _clean(
    q: Tensor, strength: Tensor, product: Tensor, first: Tensor, count: Tensor, centered: bool
) -> Tensor:
    """q − λ (C q − μ (μ·q)), from (Σ k kᵀ) q, Σ k and the count."""
    count = count.clamp(min=1)[..., None, None]
    correction = product / count
    if centered:
        mean = first / count
        correction = correction - mean * (mean * q).sum(-1, keepdim=True)
    return q - strength.to(q.dtype)[..., None] * correction
