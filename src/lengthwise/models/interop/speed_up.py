"""`speed_up`: a transformers model on our kernels, through transformers' own kernel mapping."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lengthwise.errors import UserError
from lengthwise.models.interop import kernel_layers

Model = TypeVar("Model", bound=nn.Module)

# By transformers' name for a kernel. Any family that marks its functions with these is covered.
RECURRENCES: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": kernel_layers.delta_rule,
    "fused_recurrent_gated_delta_rule": kernel_layers.delta_rule,
    "chunk_kda": kernel_layers.delta_rule,
    "fused_recurrent_kda": kernel_layers.delta_rule,
    "mamba_chunk_scan_combined": kernel_layers.mamba_scan,
}
KERNELS: dict[str, Callable[..., Any]] = RECURRENCES | {
    "selective_state_update": kernel_layers.mamba_step,
    "causal_conv1d_fn": kernel_layers.convolution,
    "causal_conv1d_update": kernel_layers.convolution_step,
    "RMSNormGated": kernel_layers.gated_norm,
    "RMSNormZeroCentered": kernel_layers.centered_norm,
}


def speed_up(model: Model) -> Model:
    """Make a Gated DeltaNet, KDA or Mamba2 model of transformers use Lengthwise's CPU kernels.

    The model is changed in place and returned. Its classes, its weights and its results stay as
    they were, and so do all other models. On another device it runs transformers' own code.
    """
    import kernels  # It takes a while, and only this function needs it.

    if not isinstance(model, nn.Module):
        raise UserError(f"speed_up takes a model, got {type(model).__name__}.")
    marked = _marked(model)
    if marked.keys().isdisjoint(RECURRENCES):
        raise UserError(
            f"{type(model).__name__} has no Gated DeltaNet, KDA or Mamba2 layer that speed_up can "
            "reach. It needs a model of transformers, loaded without USE_HUB_KERNELS=0."
        )
    mapping: dict[str, Any] = {
        name: {"cpu": _Repository(name, kind)} if name in KERNELS else {}
        for name, kind in marked.items()
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    return model


def _marked(model: nn.Module) -> dict[str, type]:
    """The class of each layer or function that has a kernel's name."""
    parts = [*model.modules()]
    parts += [part for module in parts for part in getattr(module, "_kernel_funcs", {}).values()]
    kinds: set[Any] = set(map(type, parts))
    return {kind.kernel_layer_name: kind for kind in kinds if hasattr(kind, "kernel_layer_name")}


@dataclass(frozen=True)
class _Repository:
    """Where `kernels` gets a layer from. Its own repositories are folders of built kernels."""

    layer_name: str
    replaced: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _Repository, (self.layer_name, None)  # A function's class has no address.

    def load(self) -> type[nn.Module]:
        signature = inspect.signature(self.replaced.forward)
        return type(self.layer_name, (nn.Module,), {"forward": _Forward(signature)})


@dataclass(frozen=True)
class _Forward:
    """What a replaced layer runs. `kernels` insists that it shows the layer's own signature."""

    __signature__: inspect.Signature

    __name__ = "forward"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, layer: Any, *args: Any, **named: Any) -> Any:
        try:
            return KERNELS[layer.kernel_layer_name](layer, *args, **named)
        except kernel_layers.Declined:
            return type(layer).forward(layer, *args, **named)
