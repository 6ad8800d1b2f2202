"""Which code runs an op."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Literal, Protocol, get_args

import torch
from torch import Tensor

from lengthwise.ops import chunked, native, reference
from lengthwise.ops.moments import KeyMoments
from lengthwise.ops.native import builds
from lengthwise.ops.native.arrays import READABLE, untraced
from lengthwise.ops.portable import Portable
from lengthwise.ops.triton import support

BackendName = Literal["reference", "torch", "native", "triton"]
_NAMES = get_args(BackendName)


class Backend(Protocol):
    """What a backend provides. Its arguments are checked, and it trusts them.

    A recurrence is GLA, or the delta rule when beta is given. Its g always has a last axis, of K
    or 1. CCQ's `sums` are the packed Σ k kᵀ and Σ k.
    """

    def recurrence(
        self,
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
    ) -> tuple[Tensor, Tensor | None]: ...

    def recurrence_step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        scale: float,
        state: Tensor,
        mask: Tensor | None,
    ) -> Tensor: ...

    def ccq(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        sums: tuple[Tensor, Tensor],
        count: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def ccq_step(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        moments: KeyMoments,
        mask: Tensor | None,
    ) -> Tensor: ...


_BACKENDS: dict[str, Backend] = {
    "reference": Portable(reference.scan, reference.moment),
    "torch": Portable(chunked.scan, chunked.moment),
    "native": native,
}


def resolve(name: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The name of the backend that will run. A named one either applies or raises."""
    native_applies = device.type == "cpu" and dtype != torch.float64
    if name is None and device.type == "cuda" and support.applies(device, dtype):
        return "torch" if _refused(None, support.obstacle(device)) else "triton"
    if name is None:
        if native_applies and not builds.SUPPORTED:
            _warn(f"Using the slower torch backend. {builds.WHY_UNAVAILABLE}")
        return "native" if native_applies and builds.SUPPORTED else "torch"
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"backend must be one of {', '.join(_NAMES)} or None, got {name!r}")
    if name == "native" and not native_applies:
        raise ValueError(
            "backend 'native' runs float32, bfloat16 and float16 on a CPU, "
            f"got {dtype} on {device}: use backend='torch'"
        )
    if name == "native" and not builds.SUPPORTED:
        raise RuntimeError(f"backend 'native' is unavailable. {builds.WHY_UNAVAILABLE}")
    if name == "triton" and not support.applies(device, dtype):
        raise ValueError(
            "backend 'triton' runs float32, bfloat16 and float16 on CUDA, or on a CPU under "
            f"TRITON_INTERPRET=1, got {dtype} on {device}: use backend='torch'"
        )
    if name == "triton":
        _refused(name, support.obstacle(device))
    return name


def select(name: str | None, q: Tensor, of_fla: Callable[[], str | None] = lambda: None) -> Backend:
    """`of_fla` gives the obstacle, if any, for an op that the triton backend has from fla-core."""
    chosen = resolve(name, q.device, q.dtype)
    if chosen != "triton":
        return _BACKENDS[chosen]
    # With no tokens there is no kernel to launch.
    if _refused(name, support.obstacle(q.device, q.shape[-1]) or of_fla()) or not q.numel():
        return _BACKENDS["torch"]
    from lengthwise.ops.triton import backend

    return backend


def _refused(name: str | None, obstacle: str | None) -> bool:
    if obstacle is not None and name is not None:
        raise RuntimeError(f"backend 'triton' cannot run this: {obstacle}")
    if obstacle is not None:
        _warn(f"Using the slower torch backend in place of triton: {obstacle}.")
    return obstacle is not None


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        _say_once(message)


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def runs_eagerly_native(name: str | None, *tensors: Tensor | None) -> bool:
    """Whether the native backend applies to these tensors, and nothing is tracing them."""
    if name not in (None, "native") or not builds.SUPPORTED or not untraced(*tensors):
        return False
    return all(x is None or (x.is_cpu and x.dtype in READABLE) for x in tensors)


class HasBackend:
    """A module that runs ops. None picks the fastest backend."""

    backend: BackendName | None = None
