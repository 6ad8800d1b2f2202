"""Device functions that the kernels share."""

import triton
import triton.language as tl

from lengthwise.ops.precision import UNIT_EPS

EPS = tl.constexpr(UNIT_EPS)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, in b's dtype. Plain TF32 would cost fp32 inputs half their digits."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1) + EPS)


@triton.jit
def through_unit(d_unit: tl.tensor, x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The gradient of the rows x, from that of the unit rows scale · x."""
    along = tl.sum(x * d_unit, 1) * scale * scale
    return scale[:, None] * (d_unit - along[:, None] * x)


@triton.jit
def load_rows(
    x: tl.tensor, rows: tl.tensor, real: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    inside = real[:, None] & (columns < K)[None, :]
    return tl.load(x + rows[:, None] * K + columns[None, :], inside, other=0.0)


@triton.jit
def store_rows(
    x: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    values: tl.tensor,
) -> None:
    inside = real[:, None] & (columns < K)[None, :]
    tl.store(x + rows[:, None] * K + columns[None, :], values.to(x.dtype.element_ty), inside)


@triton.jit
def packed_index(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Where `moments.pack` keeps the element of a symmetric matrix."""
    row = tl.maximum(i, j)
    return row * (row + 1) // 2 + tl.minimum(i, j)


@triton.jit
def first_slot(begin: tl.tensor, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Numbers the pieces of SIZE tokens of all sequences, with a few gaps and without a table."""
    return begin // SIZE + sequence


@triton.jit
def locate_chunk(offsets: tl.tensor, N: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """This program's sequence, its bounds, and the chunk's first token: past the end in a gap."""
    slot = tl.program_id(0)
    low, high = N * 0, N
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_slot(tl.load(offsets + middle), middle, CHUNK) <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    begin, end = tl.load(offsets + low), tl.load(offsets + low + 1)
    return low, begin, end, begin + (slot - first_slot(begin, low, CHUNK)) * CHUNK
