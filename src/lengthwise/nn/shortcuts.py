"""Whole layers as one native call, for the few rows of a decoding step.

On one token, calling a kernel from Python takes longer than running it. A shortcut reads a layer's
parameters without calling its methods or its submodules. So it applies only while `is_plain` holds
for the layer and for each of them. Otherwise it returns None, and the layer takes its usual way.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from lengthwise.ops.backends.dispatch import layer_kernels
from lengthwise.ops.backends.native.arrays import PLAIN_TYPES
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.matmul_ops import is_decoding
from lengthwise.torch_private import has_global_hooks, has_hooks, parameter, submodule

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "a_proj", "b_proj", "g_proj", "o_proj")
CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")

Kind = TypeVar("Kind", bound=type)
_METHODS: dict[type, frozenset[str]] = {}  # of each class that a shortcut may stand in for


def bypassable(kind: Kind) -> Kind:
    """Marks a class whose work a shortcut reproduces. Its subclasses are not marked."""
    methods = frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    _METHODS[kind] = methods - {"reset_parameters"}  # which no call runs
    return kind


def is_plain(module: nn.Module) -> bool:
    """Whether a module is of exactly a marked class, with no hook and no method replaced."""
    return _is_unchanged(module) and not has_global_hooks()


def _is_unchanged(module: Any) -> bool:
    methods = _METHODS.get(type(module))
    return methods is not None and methods.isdisjoint(module.__dict__) and not has_hooks(module)


class _Unusual(Exception):
    pass


def _where_it_applies(step: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    @wraps(step)
    def attempt(layer: Any, x: Tensor, *others: Any) -> Tensor | None:
        if not is_decoding(x) or not layer_kernels(layer.backend, x):
            return None
        if torch.is_autocast_enabled("cpu") or not is_plain(layer):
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
    _plain(submodule(layer, "written_keys"))
    linears = [_weights(layer, name, x) for name in PROJECTIONS]
    taps = [
        (*_weights(layer, name, x), _array(history, x.dtype))
        for name, history in zip(CONVOLUTIONS, state.histories, strict=False)
    ]
    if len(taps) < len(CONVOLUTIONS):
        raise _Unusual
    norm = _plain(submodule(layer, "o_norm"))
    if norm.groups != 1:
        raise _Unusual
    constants = (
        layer.num_heads,
        _array(parameter(layer, "A_log"), x.dtype, torch.float32),
        _array(parameter(layer, "dt_bias"), x.dtype, torch.float32),
        2.0 if layer.allow_neg_eigval else 1.0,
        _array(parameter(norm, "weight"), x.dtype, torch.float32),
        norm.eps,
    )
    ccq, cleaning, written = layer.ccq, None, [state.memory, *state.histories]
    if ccq is not None and _plain(ccq).corrects:
        if state.moments is None:
            raise _Unusual
        *sums, count = state.moments._tensors()
        learned = ccq.strength == "learned"
        cleaning = (
            _weights(ccq, "gate", x) if learned else None,
            0.0 if learned else ccq.strength,
            ccq.centered,
            ccq.steps,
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
        cleaning,
        _array(state.memory, torch.float32),
        to_dlpack(y),
        torch.get_num_threads(),
    )
    if cleaning is not None:
        count += 1 if mask is None else mask[:, 0]
    torch.autograd.graph.increment_version(written)
    return y


def _plain(module: Any) -> Any:
    """For a part of a layer that `is_plain`, which has ruled out hooks on all modules."""
    if not _is_unchanged(module):
        raise _Unusual
    return module


def _weights(parent: nn.Module, name: str, x: Tensor) -> tuple[object, object]:
    """A submodule's weight and bias."""
    module = _plain(submodule(parent, name))
    weight, bias = _array(parameter(module, "weight"), x.dtype), parameter(module, "bias")
    return weight, None if bias is None else _array(bias, x.dtype)


def _array(x: Any, *dtypes: torch.dtype) -> object:
    if not (type(x) in PLAIN_TYPES and x.dtype in dtypes and x.is_cpu and x.is_contiguous()):
        raise _Unusual
    return to_dlpack(x)
