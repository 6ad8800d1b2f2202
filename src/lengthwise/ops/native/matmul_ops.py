"""The kernels of linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.native.arrays import as_matrix, capsules
from lengthwise.ops.native.builds import kernels
from lengthwise.ops.native.layer_ops import Kernel
from lengthwise.ops.precision import no_autocast


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a few rows, without a gradient."""
    y = x.new_empty(*x.shape[:-1], weight.shape[0])
    kernels().project(*capsules(as_matrix(x), weight, bias, as_matrix(y)), torch.get_num_threads())
    return y


def multiply(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> Tensor:
    """out = a b, or out += a b, in fp32. `out` is contiguous."""
    operands = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    kernels().matmul(*capsules(as_matrix(out), *operands), add, torch.get_num_threads())
    return out


class Linear(Kernel):
    """`F.linear` for many rows."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = multiply(x.new_empty(*x.shape[:-1], len(weight)), as_matrix(x), weight.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Each is needed only for the other's gradient. A frozen layer so keeps no activations.
        wants_dx, wants_d_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_d_weight else None, weight if wants_dx else None)
        return Linear.compute(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = as_matrix(dy)
        # Under `create_graph`, torch's own product keeps the gradients differentiable.
        product = F.linear if torch.is_grad_enabled() else Linear.compute
        with no_autocast(dy):
            return (
                None if weight is None else product(dy, weight.T, None),
                None if x is None else product(rows.T, as_matrix(x).T, None),
                rows.sum(0) if ctx.needs_input_grad[2] else None,
            )
