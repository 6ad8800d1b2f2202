"""Our kernels under the names and signatures that transformers' Qwen3.5 and Qwen3-Next call.

Each takes the function that it stands in for, and leaves to it whatever C++ cannot run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lengthwise import ops
from lengthwise.ops import layers
from lengthwise.ops.backends.dispatch import layer_kernels
from lengthwise.ops.packing import Layout

Original = Callable[..., Any]
SILU = ("silu", "swish")
ROWS = Layout(mask=None, cu_seqlens=None)


def delta_rule(original: Original, query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Any:
    g, beta, state = named["g"], named["beta"], named.get("initial_state")
    if not layer_kernels(None, query, key, value, g, beta, state):
        return original(query, key, value, **named)
    q, k, v = query.float(), key.float(), value.float()
    if named.get("use_qk_l2norm_in_kernel"):
        q, k = layers.unit(q, None), layers.unit(k, None)
    keep = bool(named.get("output_final_state"))
    if state is not None and q.shape[1] == 1 and not torch.is_grad_enabled():
        # transformers may hold on to the old state, in order to roll back to it.
        state = state.to(torch.float32, copy=True)
        o = ops.gated_delta_rule_step(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], state)
        o = o[:, None]
    else:
        # The cache is overwritten in place, and the backward pass needs what it held.
        start = None if state is None else state.to(torch.float32, copy=True)
        o, state = ops.gated_delta_rule(
            q, k, v, g, beta, initial_state=start, output_final_state=keep
        )
    return o.to(query.dtype), state if keep else None


def convolution(
    original: Original, x: Tensor, weight: Tensor, bias: Tensor | None = None, **named: Any
) -> Any:
    """x is [B, C, T]."""
    usual = named.get("activation") in SILU and named.get("dilation", 1) == 1
    if not (usual and layer_kernels(None, x, weight, bias)):
        return original(x, weight, bias, **named)
    y, _ = layers.short_convolution(x.mT.contiguous(), None, weight[:, None], bias, ROWS, None)
    return y.mT


def convolution_step(
    original: Original,
    x: Tensor,
    past: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`past`, [B, C, at least width − 1], holds the latest inputs and is updated in place."""
    native = activation in SILU and layer_kernels(None, x, past, weight, bias)
    if not native or torch.is_grad_enabled():
        return original(x, past, weight, bias, activation)
    history = past[..., past.shape[-1] - (weight.shape[-1] - 1) :].mT
    y, _ = layers.short_convolution(x.mT, history, weight[:, None], bias, ROWS, None)
    past.copy_(torch.cat([past, x], -1)[..., x.shape[-1] :])
    return y.mT


def gated_norm(original: Original, norm: Any, x: Tensor, gate: Tensor) -> Any:
    if getattr(norm, "activation", "silu") in SILU and layer_kernels(None, x, gate):
        return layers.rms_norm(x, norm.weight, gate, norm.variance_epsilon, None)
    return original(norm, x, gate)


def centered_norm(original: Original, norm: Any, x: Tensor) -> Any:
    if layer_kernels(None, x):
        return layers.rms_norm(x, 1 + norm.weight.float(), None, norm.eps, None)
    return original(norm, x)


def mlp(original: Original, layer: Any, x: Tensor) -> Any:
    if layer.config.hidden_act in SILU and layer_kernels(None, x):
        return layer.down_proj(layers.swiglu(layer.gate_proj(x), layer.up_proj(x), None))
    return original(layer, x)


def linear(original: Original, layer: Any, input: Tensor) -> Tensor:
    return layers.linear(input, layer.weight, layer.bias, None)


# By the name that a Gated DeltaNet layer calls.
FUNCTIONS: dict[str, Original] = {
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "causal_conv1d_fn": convolution,
    "causal_conv1d_update": convolution_step,
}
# By the end of a class's name.
FORWARDS: dict[str, Original] = {
    "RMSNormGated": gated_norm,
    "RMSNorm": centered_norm,
    "MLP": mlp,
    "Linear": linear,
}
