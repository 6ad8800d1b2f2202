"""Every decision to run a model's layers other than by calling them.

A fast path applies only to modules that are as we built them. A hook, a subclass, an adapter or a
replaced method gets the plain path. Decoding is fused in `nn.fused`, and training in
`models.fused_blocks`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.models import fused_blocks
from lengthwise.models.blocks import Block, Choose, Parallel, plain
from lengthwise.nn.attention.layer import Attention
from lengthwise.nn.attention.long_range import LongRange
from lengthwise.nn.attention.rotary import Rotary
from lengthwise.nn.attention.softmax import Softmax
from lengthwise.nn.basics import RMSNorm, SwiGLU
from lengthwise.nn.ccq import CCQ
from lengthwise.nn.convolution import ShortConvolution
from lengthwise.nn.fused import fused, is_unmodified
from lengthwise.nn.linear_mixer import LinearMixer
from lengthwise.nn.mixer import Mixer
from lengthwise.nn.mixers.gated_deltanet import GatedDeltaNet
from lengthwise.ops.backends.native.matmul_ops import is_decoding
from lengthwise.tokens import IGNORE
from lengthwise.torch_private import has_global_hooks, has_hooks, is_traced, is_transformed

# The methods that a fused path stands in for, as they were written.
_METHODS = [
    (kind, name, method)
    for kind in (
        *(Block, Mixer, RMSNorm, SwiGLU),
        *(Attention, LongRange, Rotary, Softmax),
        *(GatedDeltaNet, LinearMixer, ShortConvolution, CCQ),
    )
    for name, method in vars(kind).items()
    if inspect.isfunction(method) and name != "__init__"
]


class FastPaths:
    """It checks each layer once, so it is valid only while nobody hooks or changes the model.

    `generate` passes one to all of its calls. Any other call of the model makes its own.
    """

    def __init__(self) -> None:
        self._steps: dict[nn.Module, Callable[..., Any]] = {}
        self._scored: dict[nn.Module, int] = {}  # for each last block, the outputs that count

    @classmethod
    def for_loss(cls, backbone: Any, targets: Tensor) -> "FastPaths":
        """For a call that gives only a loss. Its last blocks skip what precedes every target."""
        paths = cls()
        if targets.is_cpu and targets.ndim == 2 and not (is_traced() or is_transformed()):
            skipped = int((targets != IGNORE).any(0).int().argmax()) if targets.numel() else 0
            plain_end = is_unmodified(backbone.norm, RMSNorm) and not backbone.copies
            if skipped and plain_end and not is_observed(backbone):
                scored = targets.shape[1] - skipped
                paths._scored = dict.fromkeys(_last_blocks(backbone.layers), scored)
        return paths

    def for_input(self, x: Tensor, keeps_state: bool = True) -> Choose:
        if is_traced() or has_global_hooks() or _is_patched():
            return plain
        if is_decoding(x):
            return self._decoder
        trains = torch.is_grad_enabled() and x.is_cpu and x.numel() > 0 and not keeps_state
        return self._trainer if trains else plain

    def _trainer(self, module: nn.Module) -> Callable[..., Any]:
        if isinstance(module, Block) and _is_plain_layer(module):
            return partial(fused_blocks.run, module, self._scored.get(module))
        return partial(module, choose=self._trainer) if _is_plain_layer(module) else module

    def _decoder(self, module: nn.Module) -> Callable[..., Any]:
        if torch.compiler.is_compiling():  # A block may be compiled by itself.
            return module
        if isinstance(module, Block | Parallel):
            return partial(module, choose=self._decoder) if _is_plain_layer(module) else module
        if module not in self._steps:
            self._steps[module] = fused(module)
        return self._steps[module]


def _is_patched() -> bool:
    """Whether someone has replaced one of those methods on its class."""
    return any(getattr(kind, name, None) is not method for kind, name, method in _METHODS)


def _last_blocks(stack: Any) -> list[nn.Module]:
    """Those whose output no later mixer reads."""
    last = stack[-1]
    if not is_unmodified(last, Parallel):
        return [last]
    return [block for branch in last.stacks for block in _last_blocks(branch)]


def is_observed(model: nn.Module) -> bool:
    """Whether a hook would miss the outputs that `prefill` leaves out."""
    return has_global_hooks() or any(map(has_hooks, model.modules()))


def prefill(
    stack: Any, x: Tensor, states: list[Any] | None, mask: Tensor | None, choose: Choose
) -> tuple[Tensor, list[Any]]:
    """The input of a stack's last layer, which need not compute its output, and the new states."""
    *layers, last = stack
    before = states or [None] * (len(layers) + 1)
    after = []
    for layer, state in zip(layers, before[:-1], strict=True):
        x, state = choose(layer)(x, state, mask, None)
        after.append(state)
    return x, [*after, _state_after(last, x, before[-1], mask, choose)]


def _state_after(layer: Any, x: Tensor, state: Any, mask: Tensor | None, choose: Choose) -> Any:
    if has_global_hooks() or not _is_plain_layer(layer):
        return layer(x, state, mask, None)[1]
    if isinstance(layer, Parallel):
        x = layer.mixer_input(x)
        pairs = zip(layer.stacks, state or [None] * len(layer.stacks), strict=True)
        return [prefill(stack, x, own, mask, choose)[1] for stack, own in pairs]
    if layer.absent:
        return None
    mixer, x = layer.attn, layer.mixer_input(x)
    # An inherited `absorb` would not know what the subclass has changed.
    if "absorb" in vars(type(mixer)) and is_unmodified(mixer, type(mixer)):
        return mixer.absorb(x, state, mask)
    return choose(mixer)(x, state, mask, None, inplace=True)[1]


def _is_plain_layer(layer: nn.Module) -> bool:
    return is_unmodified(layer, Block) or is_unmodified(layer, Parallel)
