"""`speed_up`: a transformers model on our kernels, with nothing global patched.

Each module that gains moves to a subclass of its class. A Gated DeltaNet's subclass runs
transformers' own `forward`, and so its cache handling in whichever release is installed, in a
namespace where the names of the slow functions mean ours.
"""

import inspect
import re
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType
from typing import Any, TypeVar, cast

import transformers
from torch import nn

from lengthwise.errors import UserError
from lengthwise.models.interop import qwen

Model = TypeVar("Model", bound=nn.Module)
CLASS_NAME = re.compile(r"(?:Qwen3_5|Qwen3_5Moe|Qwen3Next)(GatedDeltaNet|RMSNormGated|RMSNorm|MLP)")
# A function between the layer and its convolutions, in later releases.
GO_BETWEEN = "causal_conv1d_forward"


def speed_up(model: Model) -> Model:
    """Make this Qwen3.5 or Qwen3-Next model of transformers use Lengthwise's CPU kernels.

    The model is changed in place and returned. Its weights, their names and its results stay as
    they were, and so do all other models. On another device it runs transformers' own code.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"speed_up takes a model, got {type(model).__name__}.")
    roles = {module: _role(type(module)) for module in model.modules()}
    if "GatedDeltaNet" not in roles.values():
        raise UserError(
            f"{type(model).__name__} has no linear-attention layer of transformers' Qwen3.5 or "
            "Qwen3-Next, which are what speed_up knows."
        )
    classes = {
        module: _faster(cast(Any, type(module)))
        for module, role in roles.items()
        if role and type(module).__module__ != __name__
    }
    for module, faster in classes.items():
        module.__class__ = faster
    return model


def _role(kind: type) -> str | None:
    if kind is nn.Linear:
        return "Linear"
    known = kind.__module__.startswith(("transformers.models.", __name__))
    found = CLASS_NAME.fullmatch(kind.__name__)
    return found[1] if known and found else None


@cache
def _faster(kind: Any) -> Any:
    role = _role(kind)

    def forward(self: nn.Module, *args: Any, **named: Any) -> Any:
        return qwen.FORWARDS[str(role)](kind.forward, self, *args, **named)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (kind,), self.__getstate__()

    method = _redirected(kind.forward) if role == "GatedDeltaNet" else forward
    members = {"forward": method, "__reduce_ex__": reduce, "__module__": __name__}
    return type(kind.__name__, (kind,), members)  # transformers finds layers by their class's name


def _blank(kind: Any) -> Any:
    """What copying and pickling start from, since a class made at run time has no address."""
    return object.__new__(_faster(kind))


def _redirected(forward: Any) -> Any:
    inner = inspect.unwrap(forward)
    names = dict(inner.__globals__)
    if "torch_chunk_gated_delta_rule" not in inner.__code__.co_names:
        raise UserError(
            f"speed_up does not know how transformers {transformers.__version__} calls its "
            "delta rule. Upgrade Lengthwise, or install transformers 5.27."
        )
    names |= {
        name: partial(ours, names[name]) for name, ours in qwen.FUNCTIONS.items() if name in names
    }
    if isinstance(names.get(GO_BETWEEN), FunctionType):
        names[GO_BETWEEN] = _in_namespace(names[GO_BETWEEN], names)
    return _in_namespace(forward, names)


def _in_namespace(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of a function, under copies of its decorators, that has these global names."""
    closure = function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        cell, names = CellType(_in_namespace(wrapped, names)), function.__globals__
        closure = tuple(cell if old.cell_contents is wrapped else old for old in closure)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy
