"""The kernels of linear layers."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.native.arrays import as_matrix, capsules
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.operators import Kernel
from lengthwise.ops.precision import no_autocast

FEW_ROWS = 16  # Up to here, reading the weights takes longer than multiplying by them.
MANY_ROWS = 64  # From here on, int8 weights are multiplied as integers.
# The BLAS keeps the matmuls that have a shorter side, or fewer multiplications, than these.
THINNEST, SMALLEST = 32, 2**25


@cache
def blas_is_slow() -> bool:
    """MKL is tuned for Intel's processors. On AMD's, our own matmul is faster."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = str(found.get("cpu_name")).startswith("AMD") and bool(found.get("avx2"))
    return amd and bool(torch.backends.mkl.is_available())


@cache
def bf16_is_emulated() -> bool:
    """On an x86 processor without bf16 instructions, widening the operands is far faster."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(found.get("avx2")) and not found.get("avx512_bf16")


def is_decoding(x: Tensor) -> bool:
    """Whether x, [B, T, D], is one token for each of a few rows, and needs no gradient."""
    return x.ndim == 3 and x.shape[1] == 1 and len(x) <= FEW_ROWS and not torch.is_grad_enabled()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By the fastest route that this processor has."""
    if _plain(x, weight) and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]:
        if is_decoding(x) and weight.is_contiguous():
            return project(x, weight, bias)
        if x.dtype == torch.bfloat16 and bf16_is_emulated():
            return linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x)
        if _worth_it(x, math.prod(x.shape[:-1]), *weight.shape):
            return Linear.call(x, weight, bias)
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a b, for matrices and without a gradient."""
    if _worth_it(a, *a.shape, b.shape[1]):
        return multiply(a.new_empty(a.shape[0], b.shape[1]), a, b)
    return torch.mm(a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if _plain(a, b) and total.is_contiguous() and _worth_it(a, len(a), *b.shape):
        multiply(total, a, b, add=True)
    else:
        total.addmm_(a, b)


def _plain(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and not torch.is_autocast_enabled("cpu")


def _worth_it(x: Tensor, *sizes: int) -> bool:
    large = math.prod(sizes) >= SMALLEST and min(sizes) >= THINNEST
    return large and x.dtype == torch.float32 and blas_is_slow()


def project(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> Tensor:
    """`F.linear` for a few rows, without a gradient. With `scales`, the weight is int8."""
    y = x.new_empty(*x.shape[:-1], weight.shape[0])
    rows, results = capsules(as_matrix(x), as_matrix(y))
    kernels().project(rows, capsules(weight, bias, scales), results, torch.get_num_threads())
    return y


def int8_matmul(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`project` for many rows. It rounds each 512 channels of a row of x to 16-bit integers."""
    y = x.new_empty(*x.shape[:-1], codes.shape[0])
    rows, results = capsules(as_matrix(x), as_matrix(y))
    kernels().int8_matmul(rows, capsules(codes, bias, scales), results, torch.get_num_threads())
    return y


def multiply(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> Tensor:
    """out = a b, or out += a b, in fp32. `out` is contiguous."""
    operands = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    kernels().matmul(*capsules(as_matrix(out), *operands), add, torch.get_num_threads())
    return out


class Linear(Kernel[Tensor]):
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
        # Under `create_graph`, torch's own matmul keeps the gradients differentiable.
        linear = F.linear if torch.is_grad_enabled() else Linear.compute
        with no_autocast(dy):
            return (
                None if weight is None else linear(dy, weight.T, None),
                None if x is None else linear(rows.T, as_matrix(x).T, None),
                rows.sum(0) if ctx.needs_input_grad[2] else None,
            )
