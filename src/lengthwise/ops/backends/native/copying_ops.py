"""The kernels of the suffix match and of the copy head's loss, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.backends.native.arrays import capsules
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.operators import Kernel
from lengthwise.ops.derivatives import first_order


class SuffixMatch(Kernel[Tensor]):
    """Σ_d gain_d ⊙ roll(xₜ₋d, d), for x, [B, taps − 1 + T, H, K], at its last T tokens."""

    @staticmethod
    def compute(x: Tensor, gain: Tensor) -> Tensor:
        u = x.new_empty(len(x), x.shape[1] - len(gain) + 1, *x.shape[2:])
        kernels().suffix_forward(*capsules(x, gain, u), torch.get_num_threads())
        return u

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain)
        return SuffixMatch.compute(x, gain)

    @staticmethod
    @first_order
    def backward(ctx: Any, du: Tensor) -> tuple[Tensor, Tensor]:
        x, gain = ctx.saved_tensors
        dx, d_gains = x.new_empty(x.shape), x.new_empty(len(x), *gain.shape)
        kernels().suffix_backward(*capsules(x, gain, du, dx, d_gains), torch.get_num_threads())
        return dx, d_gains.sum(0)


class TargetShare(Kernel[tuple[Tensor, Tensor]]):
    """Of causal attention: log Σ exp(score), and the weight on the ids that equal the target.

    It takes q, [B, T, H, K], k, [B, S, H, K], the ids, [B, S], the targets, [B, T], and a window.
    """

    @staticmethod
    def compute(*inputs: Any) -> tuple[Tensor, Tensor]:
        q = inputs[0]
        log_sum, share = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        kernels().copying_forward(capsules(*inputs, log_sum, share), torch.get_num_threads())
        return log_sum, share

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.window = inputs
        results = TargetShare.compute(*inputs)
        ctx.save_for_backward(*tensors, *results)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, d_log_sum: Tensor, d_share: Tensor) -> tuple[Tensor | None, ...]:
        q, k, ids, targets, log_sum, share = ctx.saved_tensors
        dq, dk = q.new_empty(q.shape), k.new_empty(k.shape)
        kernels().copying_backward(
            capsules(q, k, ids, targets, ctx.window, log_sum, share),
            *capsules(d_log_sum, d_share, dq, dk),
            torch.get_num_threads(),
        )
        return dq, dk, None, None, None
