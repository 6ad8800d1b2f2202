"""The norm and the MLP.

To try a change, subclass them. On a CPU, `models.fast_paths` runs these exact classes by kernels.
"""

import torch
from torch import Tensor, nn

from lengthwise.nn import init
from lengthwise.nn.projections import project, projection
from lengthwise.ops import layers
from lengthwise.ops.backends.dispatch import HasBackend
from lengthwise.ops.precision import widen


class RMSNorm(nn.Module, HasBackend):
    """x / rms(x) · weight over the last axis, times SiLU(gate) if given. Computed in fp32.

    With `groups`, each equal part of the axis has its own rms.
    """

    def __init__(self, size: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.eps, self.groups = eps, groups
        self.weight = nn.Parameter(torch.ones(size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if self.groups == 1:
            return layers.rms_norm(x, self.weight, gate, self.eps, self.backend)
        parts = split_heads(widen(x), self.groups)
        gates = None if gate is None else split_heads(gate, self.groups)
        y = layers.rms_norm(parts, None, gates, self.eps, self.backend).flatten(-2)
        return (y * self.weight).to(x.dtype)


class SwiGLU(nn.Module, HasBackend):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        init_std: float = init.INIT_STD,
    ) -> None:
        super().__init__()
        self.gate_proj = projection(hidden_size, intermediate_size, bias)
        self.up_proj = projection(hidden_size, intermediate_size, bias)
        self.down_proj = projection(intermediate_size, hidden_size, bias)
        self.init_std = init_std
        self.init_weights()

    def init_weights(self) -> None:
        init.normal(self.gate_proj, self.up_proj, self.down_proj, std=self.init_std)

    def forward(self, x: Tensor) -> Tensor:
        gate = project(self.gate_proj, x, self.backend)
        up = project(self.up_proj, x, self.backend)
        return project(self.down_proj, layers.swiglu(gate, up, self.backend), self.backend)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, x.shape[-1] // heads))
