"""Chunked GLA and the chunked delta rule, from fla-core's public functions."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.packing import keep
from lengthwise.ops.triton import interpreter, support

# fla-core takes differences of running sums, in which a huge decay would swamp the small ones.
# exp(-20) is below fp32's rounding.
STRONGEST_DECAY = -20.0


@torch.compiler.disable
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
    ops, dtype, group = _ops(), v.dtype, v.shape[2] // q.shape[2]
    # A token of zeros neither decays, writes nor reads.
    q, k, v = (keep(x, mask).to(interpreter.product_dtype(dtype)) for x in (q, k, v))
    if group > 1:
        q, k = (x.repeat_interleave(group, dim=2) for x in (q, k))
    g = keep(g, mask).float().clamp(min=STRONGEST_DECAY)
    if beta is not None:
        op, gates = ops.chunk_gated_delta_rule, {"g": g[..., 0], "beta": keep(beta, mask).float()}
    elif g.shape[-1] == 1:
        op, gates = ops.chunk_simple_gla, {"g": g[..., 0]}
    else:
        op, gates = ops.chunk_gla, {"g": g}
    o, final = op(
        q=q,
        k=k,
        v=v,
        **gates,
        scale=scale,
        initial_state=state,
        output_final_state=output_final_state,
        cu_seqlens=None if cu_seqlens is None else cu_seqlens.to(q.device),
    )
    return keep(o, mask).to(dtype), final


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(Σ v kᵀ) q, with no decay."""
    inputs = (x.to(interpreter.product_dtype(x.dtype)) for x in (q, k, v))
    o: Tensor = _ops().chunk_simple_gla(*inputs, scale=1.0)[0]
    return o


def _ops() -> Any:
    if support.interpreted():
        interpreter.prepare_fla()
    return import_module("fla.ops")
