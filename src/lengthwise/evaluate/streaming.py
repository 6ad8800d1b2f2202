"""Runs long rows through a model's state a piece at a time, so that memory stays flat."""

from torch import Tensor

from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM

PIECE = 512  # tokens of each row in one call
TOKENS_PER_CALL = 4096


def rows_per_call(length: int) -> int:
    return TOKENS_PER_CALL // min(length, PIECE)


def feed(model: LengthwiseForCausalLM, tokens: Tensor, cache: LengthwiseCache) -> Tensor:
    """Advance the cache over [B, T] tokens. Returns the logits after the last, [B, vocabulary]."""
    for piece in tokens.split(PIECE, 1):
        logits: Tensor = model(piece.to(model.device), cache=cache, logits_to_keep=1).logits
    return logits[:, -1]
