"""The two halves of a pre-norm block, each as one node of autograd's graph.

They call the kernels that the modules would call. But they add gradients inside the matmuls, cast
each tensor once, and spend a fifth of the time in Python, which is much of a small model's step.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.native import attention_ops
from lengthwise.ops.backends.native.layer_ops import Norm, Rotation, SwiGLU
from lengthwise.ops.backends.native.matmul_ops import add_product, matmul
from lengthwise.ops.derivatives import first_order
from lengthwise.ops.precision import no_autocast


class PreNorm(NamedTuple):
    eps: float
    dtype: torch.dtype  # of the matmuls after it

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        """For x, [B, T, D], a matrix with a row for each token."""
        return Norm.compute(x.flatten(0, 1), weight, None, 1 / len(weight), self.eps, self.dtype)

    def gradients(self, x: Tensor, weight: Tensor, d_normed: Tensor) -> tuple[Tensor, Any]:
        inputs = x, weight, None, 1 / len(weight), self.eps
        return Norm.gradients(inputs, d_normed, of_weight=True)[:2]


class MLP(torch.autograd.Function):
    """x + down(silu(gate(n)) · up(n)), where n = norm(x)."""

    @staticmethod
    def forward(ctx: Any, norm: PreNorm, x: Tensor, gain: Tensor, *weights: Tensor) -> Tensor:
        gate_weight, up_weight, down_weight = (w.to(norm.dtype) for w in weights)
        normed = norm(x, gain)
        gate, up = matmul(normed, gate_weight.T), matmul(normed, up_weight.T)
        inner = SwiGLU.compute(gate, up)
        # These two are needed only for the weights' gradients.
        inputs = (normed, inner) if any(ctx.needs_input_grad[3:]) else (None, None)
        ctx.norm = norm
        ctx.save_for_backward(
            x, gain, *inputs, gate, up, gate_weight, up_weight, down_weight, *weights
        )
        return _added(x, matmul(inner, down_weight.T))

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, normed, inner, gate, up, gate_weight, up_weight, down_weight, *_ = (
            ctx.saved_tensors
        )
        with no_autocast(dy):
            d_down = dy.flatten(0, 1).to(ctx.norm.dtype)
            d_gate, d_up = SwiGLU.gradients(gate, up, matmul(d_down, down_weight))
            d_normed = matmul(d_gate, gate_weight)
            add_product(d_normed, d_up, up_weight)
            dx, d_gain = ctx.norm.gradients(x, gain, d_normed)
            pairs = (d_gate, normed), (d_up, normed), (d_down, inner)
            return None, dx.add_(dy), d_gain, *_weight_gradients(ctx, pairs)


class Heads(NamedTuple):
    """What attention needs beside its weights."""

    size: int
    scale: float
    span: int  # the longest context of a query
    queries: int  # the last tokens, which alone get an output
    angles: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, [1, T, half]

    def split(self, rows: Tensor, batch: int) -> Tensor:
        return rows.view(batch, -1, rows.shape[1] // self.size, self.size)

    def rotated(self, x: Tensor, backward: bool = False) -> Tensor:
        if self.angles is None:
            return x
        cos, sin = (part[:, -x.shape[1] :] for part in self.angles)
        turned: Tensor = Rotation.compute(x, cos, -sin if backward else sin)
        return turned


class Attention(torch.autograd.Function):
    """x + attention(norm(x)) at the last tokens. The weights are q, k, v, o and maybe the shift."""

    @staticmethod
    def forward(
        ctx: Any, norm: PreNorm, x: Tensor, gain: Tensor, heads: Heads, *weights: Tensor
    ) -> Tensor:
        cast = [w.to(norm.dtype) for w in weights]
        q_weight, k_weight, v_weight, o_weight, *shift_weight = cast
        normed = norm(x, gain)
        asking = normed.view(x.shape)[:, -heads.queries :].flatten(0, 1)
        q = heads.split(matmul(asking, q_weight.T), len(x))
        k = heads.split(matmul(normed, k_weight.T), len(x))
        v = heads.split(matmul(normed, v_weight.T), len(x))
        if shift_weight:
            k[:, 1:].add_(heads.split(matmul(normed, shift_weight[0].T), len(x))[:, :-1])
        q, k = heads.rotated(q), heads.rotated(k)
        o, log_sum = attention_ops.attention_and_log_sum(q, k, v, heads.scale, heads.span, None)
        ctx.norm, ctx.heads = norm, heads
        ctx.save_for_backward(x, gain, normed, asking, q, k, v, o, log_sum, *cast, *weights)
        return _added(x[:, -heads.queries :], matmul(_rows(o), o_weight.T))

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, normed, asking, q, k, v, o, log_sum, *weights = ctx.saved_tensors
        q_weight, k_weight, v_weight, o_weight, *shift_weight = weights[: len(weights) // 2]
        heads = ctx.heads
        with no_autocast(dy):
            d_out = dy.flatten(0, 1).to(ctx.norm.dtype)
            d_o = matmul(d_out, o_weight).view(o.shape)
            inputs = q, k, v, heads.scale, heads.span, None, None
            dq, dk, dv = attention_ops.gradients(inputs, o, log_sum, d_o)
            dq, dk = heads.rotated(dq, backward=True), heads.rotated(dk, backward=True)
            pairs = [(_rows(dq), asking), (_rows(dk), normed), (_rows(dv), normed)]
            d_normed = matmul(_rows(dk), k_weight)
            add_product(d_normed, _rows(dv), v_weight)
            d_asking = matmul(_rows(dq), q_weight).view(dy.shape)
            d_normed.view(x.shape)[:, -heads.queries :].add_(d_asking)
            pairs.append((d_out, _rows(o)))
            if shift_weight:
                d_shift = _rows(F.pad(dk[:, 1:], (0, 0, 0, 0, 0, 1)))
                add_product(d_normed, d_shift, shift_weight[0])
                pairs.append((d_shift, normed))
            dx, d_gain = ctx.norm.gradients(x, gain, d_normed)
            dx[:, -heads.queries :].add_(dy)
            return None, dx, d_gain, None, *_weight_gradients(ctx, pairs)


def _rows(x: Tensor) -> Tensor:
    """[B, T, H, K] as a matrix with a row for each token."""
    return x.view(-1, x.shape[2] * x.shape[3])


def _added(x: Tensor, rows: Tensor) -> Tensor:
    return x + rows.view(x.shape)


def _weight_gradients(ctx: Any, pairs: Any) -> list[Tensor | None]:
    """From the gradient of each projection's output, and its input. The weights come last."""
    wanted = ctx.needs_input_grad[-len(pairs) :]
    return [matmul(dy.T, x) if want else None for (dy, x), want in zip(pairs, wanted, strict=True)]
