"""Replaces a model's projections by int8 ones."""

from typing import Any

from torch import nn

from lengthwise.errors import UserError
from lengthwise.models.blocks import parallel_mlps
from lengthwise.models.layers import is_ours
from lengthwise.nn.fused import is_unmodified
from lengthwise.nn.quantized import Int8Linear

# A projection to a few gates takes little memory, and its errors add up in the state.
THINNEST = 16


def quantize(model: Any, weights: str) -> None:
    """A mixer of a user's may read its weights itself, so it stays as it is."""
    if weights != "int8":
        raise UserError(f"weights can be 'int8', got {weights!r:.80}.")
    if is_quantized(model):
        raise UserError("This model's weights are int8 already.")
    if hasattr(model, "peft_config"):
        raise UserError("Merge this model's adapter before you quantize it.")
    parts = [block.mlp for block in model.blocks() if block.mlp is not None]
    parts += parallel_mlps(model)
    parts += [block.attn for block in model.blocks() if is_ours(block.entry)]
    places = [(model, "lm_head")]
    for parent in (module for part in parts for module in part.modules()):
        places += [(parent, name) for name, _ in parent.named_children()]
    chosen = [(parent, name) for parent, name in places if _is_worth_it(getattr(parent, name))]
    if not chosen:
        raise UserError(f"This model has no plain projection of {THINNEST} channels or more.")
    if not all(getattr(parent, name).weight.isfinite().all() for parent, name in chosen):
        raise UserError("This model has a weight that is not finite, which int8 cannot represent.")
    for parent, name in chosen:
        layer = Int8Linear(getattr(parent, name))
        layer.backend = model.model.norm.backend
        setattr(parent, name, layer)
    model.model.instance = object()  # Its caches are another model's now.
    model.requires_grad_(False)


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())


def _is_worth_it(layer: Any) -> bool:
    return is_unmodified(layer, nn.Linear) and min(layer.weight.shape) >= THINNEST
