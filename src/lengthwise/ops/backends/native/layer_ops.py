"""The kernels of the layers around the recurrence, with their gradients.

They are not registered operators: a compiler is given the formulas instead, which it can fuse.
"""

from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.backends.native.arrays import as_matrix, capsules, offsets, result
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.operators import Kernel
from lengthwise.ops.derivatives import first_order
from lengthwise.ops.packing import count_sequences


def _fresh(x: Tensor | None) -> Any:
    return None if x is None else torch.empty_like(x, memory_format=torch.contiguous_format)


class Norm(Kernel[Tensor]):
    """x (share Σ x² + eps)^−½ · weight · silu(gate) over the last axis."""

    @staticmethod
    def compute(
        x: Tensor,
        weight: Tensor | None,
        gate: Tensor | None,
        share: float,
        eps: float,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        y = x.new_empty(x.shape, dtype=dtype)
        inputs = capsules(as_matrix(x), weight, as_matrix(gate), share, eps)
        kernels().norm_forward(inputs, *capsules(as_matrix(y)), torch.get_num_threads())
        return y

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs[:3])
        ctx.constants = inputs[3:]
        return Norm.compute(*inputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = *ctx.saved_tensors, *ctx.constants
        return *Norm.gradients(inputs, dy, ctx.needs_input_grad[1]), None, None

    @staticmethod
    def gradients(inputs: tuple[Any, ...], dy: Tensor, of_weight: bool) -> tuple[Tensor, Any, Any]:
        """Those of x, the weight and the gate."""
        x, weight, gate, *constants = inputs
        dx, d_gate = _fresh(x), _fresh(gate)
        size = x.shape[-1]
        parts = None
        if of_weight:
            tasks = kernels().count_row_tasks(x.numel() // size, size)
            parts = x.new_empty(tasks, size, dtype=torch.float32)
        kernels().norm_backward(
            capsules(as_matrix(x), weight, as_matrix(gate), *constants),
            *capsules(as_matrix(dy)),
            capsules(as_matrix(dx), parts, as_matrix(d_gate)),
            torch.get_num_threads(),
        )
        return dx, None if parts is None else parts.sum(0), d_gate


class SwiGLU(Kernel[Tensor]):
    """silu(gate) · up."""

    @staticmethod
    def compute(gate: Tensor, up: Tensor) -> Any:
        y = _fresh(gate)
        kernels().swiglu_forward(*capsules(*map(as_matrix, (gate, up, y))), torch.get_num_threads())
        return y

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        return SwiGLU.compute(gate, up)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        return SwiGLU.gradients(gate, up, dy)

    @staticmethod
    def gradients(gate: Tensor, up: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        gradients = _fresh(gate), _fresh(up)
        arrays = capsules(*map(as_matrix, (gate, up, dy, *gradients)))
        kernels().swiglu_backward(*arrays, torch.get_num_threads())
        return gradients


class Rotation(Kernel[Tensor]):
    """RoPE on x, [B, T, H, K], by angles whose cosines and sines are [B or 1, T, half]."""

    @staticmethod
    def compute(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        y = _fresh(x)
        cos, sin = (part.expand(len(x), -1, -1) for part in (cos, sin))
        kernels().rotate(*capsules(x, cos, sin, y), torch.get_num_threads())
        return y

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return Rotation.compute(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return Rotation.call(dy, cos, -sin), None, None


class Convolution(Kernel[tuple[Tensor, Tensor]]):
    """SiLU of a causal depthwise convolution of [B, T, C], and each sequence's new history."""

    @staticmethod
    def compute(
        x: Tensor,
        history: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        y = result(x, mask)
        final = x.new_empty(count_sequences(x, cu_seqlens), weight.shape[2] - 1, x.shape[2])
        inputs = capsules(x, history, weight, bias, mask, offsets(cu_seqlens))
        kernels().convolution_forward(inputs, *capsules(y, final), torch.get_num_threads())
        return y, final

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        return Convolution.compute(*inputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        x, history, weight, bias, mask, cu_seqlens = ctx.saved_tensors
        dx, d_history = result(x, mask), _fresh(history)
        parts = x.new_empty(len(d_final), weight.shape[2] + 1, x.shape[2], dtype=torch.float32)
        kernels().convolution_backward(
            capsules(x, history, weight, bias, mask, offsets(cu_seqlens)),
            capsules(dy, d_final),
            capsules(dx, d_history, parts),
            torch.get_num_threads(),
        )
        total = parts.sum(0)
        return dx, d_history, total[:-1].T[:, None], None if bias is None else total[-1], None, None


def cross_entropy(logits: Tensor, targets: Tensor, shares: Tensor, differentiate: bool) -> Tensor:
    nats = logits.new_empty(len(logits), dtype=torch.float32)
    arrays = capsules(logits, targets.long(), shares.float(), nats)
    kernels().cross_entropy(*arrays, differentiate, torch.get_num_threads())
    return nats
