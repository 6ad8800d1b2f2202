"""The modules that a layer list builds. Each maps (x, state) to (x, state) and keeps nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.layers import Entry, build_mixer, unrolled
from lengthwise.nn.basics import RMSNorm, SwiGLU

# Gives what to call in place of a module. See `fast_paths`.
Choose = Callable[[nn.Module], Callable[..., Any]]


def plain(module: nn.Module) -> nn.Module:
    return module


class Block(nn.Module):
    """x + mixer(norm(x)), then x + mlp(norm(x)). Any mixer is `attn`, as in FLA's checkpoints."""

    absent = False  # a switch, which skips the block

    def __init__(self, entry: Entry, config: LengthwiseConfig) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.norm_eps
        self.entry = entry
        self.built_on_meta = torch.get_default_device().type == "meta"
        self.mixer_name: str = entry["mixer"]
        self.residual = entry.get("residual", True)
        self.norms_outputs = entry.get("norm") == "after"
        self.attn_norm = RMSNorm(size, eps) if entry.get("norm", True) else nn.Identity()
        self.attn = build_mixer(entry, size, eps, config.init_std)
        self.mlp: SwiGLU | None = None
        if entry.get("mlp", True):
            self.mlp_norm = RMSNorm(size, eps)
            bias = entry.get("mlp_bias", False)
            self.mlp = SwiGLU(size, config.intermediate_size, bias, config.init_std)

    def projections(self) -> list[Tensor]:
        mlp = () if self.mlp is None else self.mlp.parameters()
        return [*self.attn.projections(), *(p for p in mlp if p.ndim == 2)]

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        choose: Choose = plain,
    ) -> tuple[Tensor, Any]:
        if self.absent:
            return x, None
        x, state = self.mix(x, state, mask, cu_seqlens, choose)
        return self.feed_forward(x, choose), state

    def mix(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        choose: Choose = plain,
    ) -> tuple[Tensor, Any]:
        y, state = choose(self.attn)(self.mixer_input(x), state, mask, cu_seqlens, inplace=True)
        if self.norms_outputs:
            y = self.attn_norm(y)
        return x + y if self.residual else y.to(x.dtype), state

    def feed_forward(self, x: Tensor, choose: Choose = plain) -> Tensor:
        if self.mlp is None:
            return x
        mlp = choose(self.mlp)
        y: Tensor = self.mlp_norm(mlp(x)) if self.norms_outputs else mlp(self.mlp_norm(x))
        return x + y

    def mixer_input(self, x: Tensor) -> Tensor:
        return x if self.norms_outputs else self.attn_norm(x)


class Parallel(nn.Module):
    """The sum of several stacks that all read the same input. An absent one adds nothing.

    Like a block's mixer, the sum may have a norm before it, a residual path and an MLP after it.
    """

    def __init__(self, entry: Entry, config: LengthwiseConfig) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.norm_eps
        self.residual = entry.get("residual", False)
        self.attn_norm = RMSNorm(size, eps) if entry.get("norm") else None
        self.stacks = nn.ModuleList(build_stack(stack, config) for stack in entry["parallel"])
        self.mlp: SwiGLU | None = None
        if entry.get("mlp"):
            self.mlp_norm = RMSNorm(size, eps)
            bias = entry.get("mlp_bias", False)
            self.mlp = SwiGLU(size, config.intermediate_size, bias, config.init_std)

    def forward(
        self,
        x: Tensor,
        state: Any,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        choose: Choose = plain,
    ) -> tuple[Tensor, Any]:
        shared = self.mixer_input(x)
        outputs, states = [], []
        for s, stack in enumerate(self.stacks):
            y, own = shared, []
            for i, layer in enumerate(stack.children()):
                before = None if state is None else state[s][i]
                y, after = choose(layer)(y, before, mask, cu_seqlens)
                own.append(after)
            if not _absent(stack):
                outputs.append(y)
            states.append(own)
        if not outputs:
            return x, states
        y = sum(outputs[1:], outputs[0])
        x = x + y if self.residual else y
        if self.mlp is not None:
            x = x + choose(self.mlp)(self.mlp_norm(x))
        return x, states

    def mixer_input(self, x: Tensor) -> Tensor:
        return x if self.attn_norm is None else self.attn_norm(x)


def parallel_mlps(model: nn.Module) -> list[SwiGLU]:
    """The MLPs that belong to no block."""
    layers = (module for module in model.modules() if isinstance(module, Parallel))
    return [layer.mlp for layer in layers if layer.mlp is not None]


def bounded_states(stack: nn.Module, states: list[Any]) -> list[Any]:
    """The states of a stack, each at its full size. A state that grows without bound is None."""
    kept: list[Any] = []
    for layer, state in zip(stack.children(), states, strict=True):
        if not isinstance(layer, Block):
            stacks = layer.get_submodule("stacks").children()
            kept.append([bounded_states(*pair) for pair in zip(stacks, state, strict=True)])
        elif state is None or layer.attn.values_per_token():
            kept.append(None)
        else:
            kept.append(layer.attn.at_full_size(state))
    return kept


def _absent(part: nn.Module) -> bool:
    return part.absent if isinstance(part, Block) else all(map(_absent, part.children()))


def build_stack(layers: Sequence[Entry], config: LengthwiseConfig) -> nn.ModuleList:
    return nn.ModuleList(
        (Parallel if "parallel" in entry else Block)(entry, config) for entry in unrolled(layers)
    )
