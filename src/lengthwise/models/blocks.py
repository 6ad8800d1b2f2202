"""The modules that a layer list builds. Each maps (x, state) to (x, state) and keeps nothing."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.layers import Entry, build_mixer, unrolled
from lengthwise.nn.basics import Linear, RMSNorm, SwiGLU


class Block(nn.Module):
    """x + mixer(norm(x)), then x + mlp(norm(x)). Any mixer is `attn`, as in FLA's checkpoints."""

    def __init__(self, entry: Entry, config: LengthwiseConfig) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.norm_eps
        self.mixer_name: str = entry["mixer"]
        self.absent = self.mixer_name == "attention" and not config.attention_enabled
        self.residual = entry.get("residual", True)
        self.attn_norm = RMSNorm(size, eps) if entry.get("norm", True) else nn.Identity()
        self.attn = build_mixer(entry, size, eps)
        self.mlp: SwiGLU | None = None
        if entry.get("mlp", True):
            self.mlp_norm = RMSNorm(size, eps)
            self.mlp = SwiGLU(size, config.intermediate_size)
        outputs = (self.attn.output_name, "down_proj") if entry.get("zero_init") else ()
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.init_std = 0 if name.rpartition(".")[2] in outputs else config.init_std

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Any]:
        if self.absent:
            return x, None
        y, state = self.attn(self.attn_norm(x), state, mask, cu_seqlens, inplace=True)
        x = x + y if self.residual else y.to(x.dtype)
        return x if self.mlp is None else x + self.mlp(self.mlp_norm(x)), state


class Parallel(nn.Module):
    """The sum of several stacks that all read the same input. An absent one adds nothing."""

    def __init__(self, entry: Entry, config: LengthwiseConfig) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(build_stack(stack, config) for stack in entry["parallel"])

    def forward(
        self, x: Tensor, state: Any, mask: Tensor | None, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Any]:
        outputs, states = [], []
        for s, stack in enumerate(self.stacks):
            y, own = x, []
            for i, layer in enumerate(stack.children()):
                y, after = layer(y, None if state is None else state[s][i], mask, cu_seqlens)
                own.append(after)
            if not _absent(stack):
                outputs.append(y)
            states.append(own)
        return sum(outputs[1:], outputs[0]) if outputs else x, states


def _absent(part: nn.Module) -> bool:
    return part.absent if isinstance(part, Block) else all(map(_absent, part.children()))


def build_stack(layers: Sequence[Entry], config: LengthwiseConfig) -> nn.ModuleList:
    return nn.ModuleList(
        (Parallel if "parallel" in entry else Block)(entry, config) for entry in unrolled(layers)
    )
