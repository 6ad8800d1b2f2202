"""Sequence mixers as plain modules: ``y, state = mixer(x, state, mask, cu_seqlens)``."""

from lengthwise.nn.attention import Attention
from lengthwise.nn.ccq import CCQ
from lengthwise.nn.delta_product import GatedDeltaProduct
from lengthwise.nn.gated_deltanet import GatedDeltaNet
from lengthwise.nn.gla import GatedLinearAttention
from lengthwise.nn.kda import KimiDeltaAttention
from lengthwise.nn.lstm import LSTM
from lengthwise.nn.mamba2 import Mamba2

__all__ = [
    "CCQ",
    "LSTM",
    "Attention",
    "GatedDeltaNet",
    "GatedDeltaProduct",
    "GatedLinearAttention",
    "KimiDeltaAttention",
    "Mamba2",
]
