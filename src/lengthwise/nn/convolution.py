"""The short causal convolution in front of a linear-attention memory."""

import torch
from torch import Tensor, nn

from lengthwise.nn.mixer import Call, check_rows
from lengthwise.nn.options import refuse_idle, require_up_to
from lengthwise.ops.backends.dispatch import HasBackend
from lengthwise.ops.layers import short_convolution

LONGEST_CONVOLUTION = 1024


def check_convolution(use_short_conv: bool, conv_size: int, conv_bias: bool) -> None:
    """For the options of a mixer whose convolutions can be left out."""
    if not use_short_conv:
        refuse_idle("without use_short_conv", conv_size=conv_size != 4, conv_bias=conv_bias)


class ShortConvolution(nn.Module, HasBackend):
    """SiLU of a depthwise convolution over each sequence's last `width` real tokens."""

    def __init__(self, channels: int, width: int, bias: bool, *, initialize: bool = True) -> None:
        super().__init__()
        require_up_to(LONGEST_CONVOLUTION, conv_size=width)
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        if initialize:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @torch.no_grad()
    def init_as_delay(self, tokens: int, stagger: int = 1) -> None:
        """Make channel c pass on the input from ``tokens + c % stagger`` positions back."""
        self.weight.zero_()
        for turn in range(stagger):
            self.weight[turn::stagger, :, -1 - tokens - turn] = 1

    def forward(self, x: Tensor, history: Tensor | None, call: Call) -> tuple[Tensor, Tensor]:
        """x is [B, T, C]. A history, [N, width − 1, C], has the latest inputs, oldest first."""
        if history is not None:
            check_rows(history, call)
        return short_convolution(x, history, self.weight, self.bias, call.layout, self.backend)
