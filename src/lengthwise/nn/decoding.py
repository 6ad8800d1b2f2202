"""Whole layers as one native call, for the few rows of a decoding step.

On one token, calling a kernel from Python takes longer than running it. These functions read the
submodules' parameters without calling them. So they return None, and the layer takes its usual way,
if a submodule has a hook or has been replaced, as by an adapter or a quantised layer.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from lengthwise.ops.backends import runs_eagerly_native
from lengthwise.ops.linear import is_decoding
from lengthwise.ops.native.arrays import PLAIN_TYPES
from lengthwise.ops.native.builds import kernels

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "a_proj", "b_proj", "g_proj", "o_proj")
CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")

Kind = TypeVar("Kind", bound=type)
_KNOWN: set[type] = set()


def bypassable(kind: Kind) -> Kind:
    """Marks a class whose `forward` the native steps reproduce. Its subclasses are not marked."""
    _KNOWN.add(kind)
    return kind


class _Unusual(Exception):
    pass


def _where_it_applies(step: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    @wraps(step)
    def attempt(layer: Any, x: Tensor, *others: Any) -> Tensor | None:
        if not runs_eagerly_native(layer.backend, x) or not is_decoding(x):
            return None
        if torch.is_autocast_enabled("cpu"):
            return None
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            return None
        try:
            return step(layer, x, *others)
        except _Unusual:
            return None

    return attempt


@_where_it_applies
def mlp_step(mlp: nn.Module, x: Tensor) -> Tensor:
    linears = [_weights(mlp, name, x) for name in ("gate_proj", "up_proj", "down_proj")]
    y = x.new_empty(x.shape)
    kernels().mlp_step(to_dlpack(x), linears, to_dlpack(y), torch.get_num_threads())
    return y


@_where_it_applies
def delta_net_step(layer: Any, x: Tensor, state: Any, mask: Tensor | None) -> Tensor:
    """Gated DeltaNet's `mix`, with all of its state updated in place."""
    linears = [_weights(layer, name, x) for name in PROJECTIONS]
    taps = [
        (*_weights(layer, name, x), _array(history, x.dtype))
        for name, history in zip(CONVOLUTIONS, state.histories, strict=False)
    ]
    if len(taps) < len(CONVOLUTIONS):
        raise _Unusual
    constants = (
        layer.num_heads,
        _array(layer.A_log, x.dtype),
        _array(layer.dt_bias, x.dtype),
        2.0 if layer.allow_neg_eigval else 1.0,
        _weights(layer, "o_norm", x)[0],
        layer.o_norm.eps,
    )
    ccq, curvature, written = layer.ccq, None, [state.memory, *state.histories]
    if ccq is not None and _plain(ccq).corrects:
        if state.moments is None:
            raise _Unusual
        *sums, count = state.moments._tensors()
        learned = ccq.strength == "learned"
        curvature = (
            _weights(ccq, "gate", x) if learned else None,
            0.0 if learned else ccq.strength,
            ccq.centered,
            *(_array(part, torch.float32) for part in sums),
            to_dlpack(count),
        )
        written += sums
    elif state.moments is not None:
        raise _Unusual

    y = x.new_empty(x.shape)
    kernels().delta_net_step(
        to_dlpack(x),
        None if mask is None else to_dlpack(mask),
        linears,
        taps,
        constants,
        curvature,
        _array(state.memory, torch.float32),
        to_dlpack(y),
        torch.get_num_threads(),
    )
    if curvature is not None:
        count += 1 if mask is None else mask[:, 0]
    torch.autograd.graph.increment_version(written)
    return y


def _plain(module: Any) -> Any:
    if type(module) not in _KNOWN or module._forward_hooks or module._forward_pre_hooks:
        raise _Unusual
    if "forward" in module.__dict__:
        raise _Unusual
    return module


def _weights(parent: nn.Module, name: str, x: Tensor) -> tuple[object, object]:
    """A submodule's weight and bias. Attributes of modules are slow, so it reads their tables."""
    parameters = _plain(parent._modules.get(name))._parameters
    bias = parameters.get("bias")
    return _array(parameters.get("weight"), x.dtype), None if bias is None else _array(
        bias, x.dtype
    )


def _array(x: Any, dtype: torch.dtype) -> object:
    if not (type(x) in PLAIN_TYPES and x.dtype == dtype and x.is_cpu and x.is_contiguous()):
        raise _Unusual
    return to_dlpack(x)
