"""Our ops under flash-linear-attention's names, so that code for `fla.ops` runs on a CPU.

Change ``from fla.ops import chunk_gla`` to ``from lengthwise.ops.fla import chunk_gla``. The
arguments after FLA's `output_final_state` must be given by name. One that is not listed here is a
TypeError. The recurrent forms give the same results as the chunked ones, and are differentiable.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.delta_rule import gated_delta_rule
from lengthwise.ops.gla import gla
from lengthwise.ops.layers import unit
from lengthwise.ops.precision import state_dtype, widen

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
]

Result = tuple[Tensor, Tensor | None]


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """`gla`. With `state_v_first`, states are [N, H, V, K]."""
    o, state = gla(
        q,
        k,
        v,
        g,
        scale=scale,
        initial_state=_ours(initial_state, q, state_v_first),
        output_final_state=bool(output_final_state),
        cu_seqlens=cu_seqlens,
    )
    return o, _theirs(state, state_v_first)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """`gated_delta_rule`, after the norms and gates that FLA can compute in its kernel."""
    if use_qk_l2norm_in_kernel:
        q, k = unit(q, None), unit(k, None)
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = widen(beta).sigmoid() * (2 if allow_neg_eigval else 1)
    elif allow_neg_eigval:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    o, state = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=_ours(initial_state, q, state_v_first),
        output_final_state=bool(output_final_state),
        cu_seqlens=cu_seqlens,
    )
    return o, _theirs(state, state_v_first)


def chunk_kda(*args: Any, safe_gate: bool = False, **named: Any) -> Result:
    """`chunk_gated_delta_rule` with g of [B, T, HV, K]. `safe_gate` changes no result."""
    return chunk_gated_delta_rule(*args, **named)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **named: Any,
) -> Result:
    """`chunk_gla`. Without `gk`, nothing decays."""
    _refuse_value_decay(gv)
    g = v.new_zeros(v.shape[:-1]) if gk is None else gk
    return chunk_gla(q, k, v, g, scale, initial_state, output_final_state, **named)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **named: Any,
) -> Result:
    """`chunk_gated_delta_rule`. `g` decays by head and `gk` by channel; β defaults to 1."""
    _refuse_value_decay(gv)
    if gk is not None and named.get("use_gate_in_kernel"):
        raise ValueError("gk cannot be used with use_gate_in_kernel")
    g = v.new_zeros(v.shape[:-1]) if g is None else g
    g = g if gk is None else g[..., None] + gk
    beta = v.new_ones(v.shape[:-1]) if beta is None else beta
    return chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, **named
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **named: Any,
) -> Result:
    """`chunk_kda`."""
    gate: dict[str, Any] = {"A_log": A_log, "dt_bias": dt_bias}
    return chunk_kda(q, k, v, g, beta, scale, initial_state, output_final_state, **gate, **named)


def _log_decay(
    g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    if A_log is None:
        raise ValueError("A_log is needed with use_gate_in_kernel")
    step = widen(g) if dt_bias is None else widen(g) + dt_bias.view(g.shape[2:])
    rate = widen(A_log).exp().view(-1, *[1] * (g.ndim - 3))
    if lower_bound is None:
        return -rate * F.softplus(step)
    return lower_bound * torch.sigmoid(rate * step)


def _refuse_value_decay(gv: Tensor | None) -> None:
    if gv is not None:
        raise ValueError("gv is not supported: no op here decays by value channel")


def _ours(state: Tensor | None, q: Tensor, v_first: bool) -> Tensor | None:
    if state is None:
        return None
    return (state.mT if v_first else state).to(state_dtype(q.dtype))


def _theirs(state: Tensor | None, v_first: bool) -> Tensor | None:
    return state.mT.contiguous() if v_first and state is not None else state
