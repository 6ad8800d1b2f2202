"""What the two PyTorch backends share: each supplies only the mathematics for a batch of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lengthwise.ops.moments import PENDING_KEYS, KeyMoments, pack, unpack
from lengthwise.ops.packing import Layout, Tensors, count_sequences, keep, run_rows
from lengthwise.ops.precision import state_dtype, unit
from lengthwise.ops.rules import Cleaning, Rule


@dataclass(frozen=True)
class Portable:
    """A backend made from two functions of [B, T, ...] inputs whose masked tokens are zero.

    `scan(rule, state)` returns Sᵀ q for each token, and the final state.
    `moment(q, k, second)` returns (Σ k kᵀ) q for each token, and the final Σ k kᵀ.
    """

    scan: Callable[[Rule, Tensor], tuple[Tensor, Tensor]]
    moment: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

    def recurrence(
        self,
        rule: Rule,
        scale: float,
        state: Tensor | None,
        layout: Layout,
        output_final_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        def op(inputs: Tensors, states: Tensors, _: Tensor) -> tuple[Tensor, Tensors]:
            o, final = self.scan(type(rule)(*inputs), states[0])
            return o, [final]

        q, v = rule.q, rule.v
        if state is None:
            shape = count_sequences(q, layout.cu_seqlens), v.shape[2], q.shape[3], v.shape[3]
            state = q.new_zeros(shape, dtype=state_dtype(q.dtype))
        o, (state,) = run_rows(op, _widened(rule).tensors(), [state], *layout)
        return (scale * o).to(v.dtype), state if output_final_state else None

    def recurrence_step(
        self, rule: Rule, scale: float, state: Tensor, mask: Tensor | None
    ) -> Tensor:
        def read(x: Tensor) -> Tensor:
            return (x[..., None, :] @ state)[..., 0, :]

        token = _widened(rule).map(lambda x: keep(x, mask))
        state.mul_(token.g.exp()[..., None])
        state.addcmul_(token.k[..., None], token.written(read)[..., None, :])
        return keep(scale * read(token.q), mask).to(rule.v.dtype)

    def ccq(
        self, inputs: Cleaning, sums: tuple[Tensor, Tensor], count: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor]:
        def op(rows: Tensors, states: Tensors, real: Tensor) -> tuple[Tensor, Tensors]:
            q, k, strength = unit(rows[0]), unit(rows[1]), rows[2]
            second, first, count = states
            product, second = self.moment(q, k, unpack(second, q.shape[-1]))
            firsts = first[:, None] + k.cumsum(1)
            counts = count[:, None] + real.cumsum(1)
            q_clean = _clean(q, strength, product, firsts, counts, inputs.centered)
            return q_clean, [pack(second), firsts[:, -1].clone()]

        tokens = [inputs.q, inputs.k, inputs.strength]
        q_clean, (second, first) = run_rows(op, tokens, [*sums, count], *layout)
        return q_clean.to(inputs.q.dtype), second, first

    def ccq_step(self, inputs: Cleaning, moments: KeyMoments, mask: Tensor | None) -> Tensor:
        q, k = inputs.q, inputs.k
        second, first, pending, count = moments._tensors()
        slot = torch.arange(PENDING_KEYS, device=q.device) == (count % PENDING_KEYS)[:, None]
        if mask is not None:
            slot &= mask[:, None]
        pending.copy_(torch.where(slot[:, None, :, None], unit(k)[:, :, None], pending))
        count += slot.any(1)

        all_second, all_first = moments._sums()
        query = unit(q)
        product = (unpack(all_second, q.shape[-1]) @ query[..., None])[..., 0]
        q_clean = _clean(query, inputs.strength, product, all_first, count, inputs.centered)

        full = slot[:, -1, None, None]
        second.copy_(torch.where(full, all_second, second))
        first.copy_(torch.where(full, all_first, first))
        pending.masked_fill_(full[..., None], 0)
        return keep(q_clean, mask).to(q.dtype)


def _widened(rule: Rule) -> Rule:
    """In the state's precision, with q and k for each value head."""
    dtype = state_dtype(rule.q.dtype)
    return rule.map(lambda x: x.to(dtype)).by_value_head()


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
