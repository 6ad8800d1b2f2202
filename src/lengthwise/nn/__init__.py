"""Sequence mixers as plain modules: ``y, state = mixer(x, state, mask, cu_seqlens)``."""

from lengthwise.nn.attention import Attention
from lengthwise.nn.ccq import CCQ
from lengthwise.nn.gated_deltanet import GatedDeltaNet
from lengthwise.nn.gla import GatedLinearAttention
from lengthwise.nn.lstm import LSTM
from lengthwise.nn.mamba2 import Mamba2

__all__ = ["CCQ", "LSTM", "Attention", "GatedDeltaNet", "GatedLinearAttention", "Mamba2"]
