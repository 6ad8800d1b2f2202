"""The kernel of causal softmax attention, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.backends.native.arrays import capsules, offsets, result
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.operators import Kernel
from lengthwise.ops.derivatives import first_order
from lengthwise.ops.packing import Layout


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, layout: Layout
) -> Tensor:
    """[B, T, H, V] for q, [B, T, H, K], whose tokens are the last of those of k and v.

    k and v are [B, S, HK, K or V], and a mask is [B, S]. With packed sequences, S is T.
    """
    span = window or k.shape[1] + 1
    return Attention.call(q, k, v, scale, span, layout.mask, offsets(layout.cu_seqlens))


def attention_and_log_sum(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`attention` without a gradient, and each query's ln Σ exp(score), [B, T, H]."""
    log_sum = q.new_zeros(q.shape[:3], dtype=torch.float32)
    return _attend((q, k, v, scale, window or k.shape[1] + 1, mask, None), log_sum), log_sum


def _attend(inputs: tuple[Any, ...], log_sum: Tensor | None) -> Tensor:
    q, _, v, _, _, mask, _ = inputs
    o = result(v, mask, *q.shape[:3], v.shape[3])
    kernels().attention_forward(capsules(*inputs), capsules(o, log_sum), torch.get_num_threads())
    return o


class Attention(Kernel[Tensor]):
    """Its inputs are q, k, v, the scale, the window, the mask and the offsets."""

    @staticmethod
    def compute(*inputs: Any) -> Tensor:
        return _attend(inputs, None)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v, ctx.scale, ctx.window, mask, cu_seqlens = inputs
        log_sum = q.new_empty(q.shape[:3], dtype=torch.float32)
        o = _attend(inputs, log_sum)
        ctx.save_for_backward(q, k, v, mask, cu_seqlens, o, log_sum)
        return o

    @staticmethod
    @first_order
    def backward(ctx: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, cu_seqlens, o, log_sum = ctx.saved_tensors
        inputs = q, k, v, ctx.scale, ctx.window, mask, cu_seqlens
        return *gradients(inputs, o, log_sum, d_o), None, None, None, None


def gradients(inputs: tuple[Any, ...], o: Tensor, log_sum: Tensor, d_o: Tensor) -> list[Tensor]:
    """Those of q, k and v, for the inputs of `Attention`."""
    q, k, v, _, _, mask, _ = inputs
    found = [result(x, mask) for x in (q, k, v)]
    kernels().attention_backward(
        capsules(*inputs), capsules(o, log_sum, d_o), capsules(*found), torch.get_num_threads()
    )
    return found
