"""One way to score tokens, for our models and for any causal LM of transformers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.files import short_digest
from lengthwise.generation.generator import Generator, TextGenerator
from lengthwise.models import LengthwiseCache
from lengthwise.models.loss import rows_per_block
from lengthwise.ops.precision import widen
from lengthwise.tokens import IGNORE

CHUNK = 512  # tokens of each sequence in one call
GPU_CHUNK = 4096  # Launching a kernel takes the same time for any size.
TOKENS_PER_CALL = 4096
CACHED_TOKENS = 2**15  # in a whole batch, where the cache grows with each token


def batch_size(length: int) -> int:
    """For sequences that run a chunk at a time."""
    return TOKENS_PER_CALL // min(length, CHUNK)


class Reader(Generator):
    """Our models are scored a chunk at a time, so that memory stays flat."""

    def batch_size(self, length: int) -> int:
        if not self.ours:
            return max(1, TOKENS_PER_CALL // length)
        cache_bytes = self.model.model.cache_bytes
        if cache_bytes(length + 1) == cache_bytes(length):
            return batch_size(length)
        return max(1, min(batch_size(length), CACHED_TOKENS // length))

    @torch.inference_mode()
    def score(
        self, inputs: Tensor, targets: Tensor, advance: Callable[[slice], object] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each target's nats, and whether it is the likeliest token. All are [B, T].

        An ignored target costs nothing and counts as likeliest. Sequences may be padded at their
        end, where causality makes it harmless.
        """
        nats = torch.zeros(inputs.shape, dtype=torch.float64)
        likeliest = torch.ones(inputs.shape, dtype=torch.bool)
        head = self.model.get_output_embeddings() if self._head_is_last else nn.Identity()
        block = rows_per_block(self.model.config.get_text_config().vocab_size, self.model.device)
        for columns, features in self._features(inputs.to(self.model.device)):
            for places in (targets[:, columns] != IGNORE).nonzero().split(block):
                at = tuple(places.T)
                logits = widen(head(features[at]))
                wanted = targets[:, columns][at].to(logits.device)
                losses = F.cross_entropy(logits, wanted, reduction="none")
                nats[:, columns][at] = losses.cpu().double()
                likeliest[:, columns][at] = (logits.argmax(-1) == wanted).cpu()
            if advance is not None:
                advance(columns)
        return nats, likeliest

    @property
    def _head_is_last(self) -> bool:
        """Whether the logits can be made a block at a time. Some models cap, scale or mix them."""
        return not self.model.model.copies if self.ours else self._foreign_head_is_last

    @cached_property
    def _foreign_head_is_last(self) -> bool:
        head, base = self.model.get_output_embeddings(), self.model.base_model
        if head is None or base is self.model:
            return False
        tokens = torch.arange(4, device=self.model.device)[None]
        hidden = base(tokens, use_cache=False)[0]
        if hidden.shape[-1] != head.weight.shape[-1]:
            return False
        return bool((head(hidden) == self.model(tokens, use_cache=False).logits).all())

    def _features(self, inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """What the head reads, or else the logits, for one range of columns after another."""
        if not self.ours:
            module = self.model.base_model if self._head_is_last else self.model
            yield slice(None), module(inputs, use_cache=False)[0]
            return
        cache = LengthwiseCache()
        size = CHUNK if inputs.device.type == "cpu" else GPU_CHUNK
        step = max(1, rows_per_block(self.model.config.vocab_size, inputs.device) // len(inputs))
        for first in range(0, inputs.shape[1], size):
            base = self.model.model(inputs[:, first : first + size], cache=cache)
            length = base.last_hidden_state.shape[1]
            if self._head_is_last:
                yield slice(first, first + length), base.last_hidden_state
                continue
            for start in range(0, length, step):
                end = min(start + step, length)
                logits = self.model.logits_at(base, slice(start, end))
                yield slice(first + start, first + end), logits


class TextReader(TextGenerator, Reader):
    """A model with its tokenizer."""

    @cached_property
    def digest(self) -> str:
        """Of all that decides the tokens that the model reads, and where its answers end."""
        return short_digest(
            [self.encoder.fingerprint, self.opening, self.native, self.end_tokens()]
        )

    def answer(
        self,
        prompt: list[int],
        most: int,
        stops: Sequence[str] = (),
        cache: LengthwiseCache | None = None,
    ) -> str:
        """The greedy continuation, through the token that completes one of `stops`.

        Newlines at its start do not stop it. `cache` contains the start of the prompt, and is kept.
        """

        def finished(tokens: list[int]) -> bool:
            return any(stop in self.decode(tokens).lstrip("\n") for stop in stops)

        return self.decode(self.continue_greedily(prompt, most, finished, cache))
