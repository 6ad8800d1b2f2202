"""GLA and the gated delta rule as torch operators. An empty tensor stands for an absent result."""

import math
from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.native.arrays import (
    add_token_axis,
    capsules,
    contiguous_in_place,
    offsets,
    readable,
    result,
)
from lengthwise.ops.native.builds import kernels

# One state is saved per this many tokens (kSegment in kernels.h, where the bindings check it).
SEGMENT = 128


def recurrence(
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
    save = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, g, beta, state)
    )
    inputs = [x if x is None else readable(x) for x in (q, k, v, g, beta)]
    o, final, _ = _forward(
        *inputs, state, mask, offsets(cu_seqlens), scale, output_final_state, save
    )
    return o.to(v.dtype), final if output_final_state else None


def recurrence_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float,
    state: Tensor,
    mask: Tensor | None,
) -> Tensor:
    inputs = [x if x is None else readable(x) for x in (q, k, v, g, beta)]
    o: Tensor = _step(*inputs, state, mask, scale)
    return o.to(v.dtype)


def _sequences(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _slabs(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> int:
    """The tasks that share a head's value columns, so that few heads still fill all threads."""
    threads, heads = torch.get_num_threads(), _sequences(q, cu_seqlens) * v.shape[2]
    if heads >= 2 * threads:
        return 1
    return max(1, min(threads // math.gcd(heads, threads), v.shape[3] // 32))


def _forward_results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    final: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, _, key_size), (heads, value_size) = q.shape, v.shape[2:]

    def states(count: int) -> Tensor:
        return q.new_empty(count, heads, key_size, value_size, dtype=torch.float32)

    return (
        result(v, mask),
        states(_sequences(q, cu_seqlens) if final else 0),
        states(batch * length // SEGMENT if save else 0),
    )


@torch.library.custom_op("lengthwise::recurrence", mutates_args=(), device_types="cpu")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    final: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = q, k, v, g, beta, state, mask, cu_seqlens, scale
    o, final_state, saved = _forward_results(*inputs, final, save)
    kernels().recurrence_forward(
        capsules(*inputs),
        capsules(o, final_state if final else None, saved if save else None),
        _slabs(q, v, cu_seqlens),
        torch.get_num_threads(),
    )
    return o, final_state, saved


@torch.library.custom_op("lengthwise::recurrence_backward", mutates_args=(), device_types="cpu")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    saved: Tensor,
    d_o: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    slabs = _slabs(q, v, cu_seqlens)
    parts = v.shape[2] * slabs

    # Each task writes a gradient of its own. Summing them here keeps the order, and so the bits.
    def per_task(x: Tensor) -> Tensor:
        dtype = x.dtype if x.shape[2] == parts else torch.float32
        return result(x, mask, *x.shape[:2], parts, *x.shape[3:], dtype=dtype)

    def total(d: Tensor, x: Tensor) -> Tensor:
        heads = x.shape[2]
        return d if heads == parts else d.unflatten(2, (heads, parts // heads)).sum(3).to(x.dtype)

    dq, dk, dv, dg = per_task(q), per_task(k), result(v, mask), per_task(g)
    dbeta = None if beta is None else per_task(beta)
    d_state = None if state is None else state.new_empty(state.shape)
    kernels().recurrence_backward(
        capsules(q, k, v, g, beta, state, mask, cu_seqlens, scale),
        capsules(saved, d_o, d_final),
        capsules(dq, dk, dv, dg, dbeta, d_state),
        slabs,
        torch.get_num_threads(),
    )
    gradients = [total(dq, q), total(dk, k), dv, total(dg, g)]
    if beta is not None and dbeta is not None:
        gradients.append(total(dbeta, beta))
    return gradients if d_state is None else [*gradients, d_state]


@torch.library.custom_op("lengthwise::recurrence_step", mutates_args=["state"], device_types="cpu")
def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    o = result(v, mask)
    inputs = capsules(*map(add_token_axis, (q, k, v, g, beta, None, mask)), None, scale)
    with contiguous_in_place(state) as (state,):
        kernels().recurrence_step(inputs, *capsules(o[:, None], state), torch.get_num_threads())
    return o


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.final, _ = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_o: Tensor | None, d_final: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    *inputs, saved = ctx.saved_tensors
    if d_o is None:
        d_o = inputs[2].new_zeros(()).expand_as(inputs[2])
    gradients = iter(_backward(*inputs, ctx.scale, saved, d_o, d_final if ctx.final else None))
    return *(None if x is None else next(gradients) for x in inputs[:6]), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_remember)
_forward.register_fake(_forward_results)
_backward.register_fake(lambda *args: [x.new_empty(x.shape) for x in args[:6] if x is not None])
_step.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
