"""A linear layer with int8 weights, for inference."""

import torch
from torch import Tensor, nn

from lengthwise.ops import layers
from lengthwise.ops.backends.dispatch import HasBackend
from lengthwise.ops.precision import widen

LARGEST_CODE = 127


class Int8Linear(nn.Module, HasBackend):
    """y = x (scales ⊙ codes)ᵀ + bias, with one scale for each output."""

    bias: Tensor | None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        scales = (widen(weight).abs().amax(1) / LARGEST_CODE).to(weight.dtype)
        steps = widen(scales).masked_fill(scales == 0, 1)[:, None]
        codes = (widen(weight) / steps).round().clamp(-LARGEST_CODE, LARGEST_CODE)
        self.codes = nn.Parameter(codes.to(torch.int8), requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.register_parameter("bias", layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return layers.int8_linear(x, self.codes, self.scales, self.bias, self.backend)
