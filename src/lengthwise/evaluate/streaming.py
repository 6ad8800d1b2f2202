"""Runs long rows through a model's state a piece at a time, so that memory stays flat."""

import torch
from torch import Tensor

from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM

PIECE = 512  # tokens of each row in one call
TOKENS_PER_CALL = 4096
ON_A_GPU = 8  # times as long a piece, as launching its kernels takes the same time for any size


def piece(device: torch.device) -> int:
    return PIECE if device.type == "cpu" else PIECE * ON_A_GPU


def rows_per_call(length: int) -> int:
    return TOKENS_PER_CALL // min(length, PIECE)


def feed(model: LengthwiseForCausalLM, tokens: Tensor, cache: LengthwiseCache) -> Tensor:
    """Advance the cache over [B, T] tokens. Returns the logits after the last, [B, vocabulary]."""
    tokens = tokens.to(model.device)
    if tokens.shape[1] > 1:
        model.read(tokens[:, :-1], cache)
    logits: Tensor = model(tokens[:, -1:], cache=cache).logits
    return logits[:, -1]
