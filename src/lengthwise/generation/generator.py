"""One way to prefill and decode, for our models and for any causal LM of transformers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lengthwise import hardware
from lengthwise.data.text.documents import LONGEST_PIECE, cut
from lengthwise.data.text.tokenizer import Encoder
from lengthwise.errors import Argument, UserError
from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM
from lengthwise.models.inputs import CACHE_NAME


def prefill(model: LengthwiseForCausalLM, tokens: Tensor, cache: LengthwiseCache) -> Tensor:
    """Advance the cache over [B, T] tokens. Returns the logits after the last, [B, vocabulary]."""
    tokens = tokens.to(model.device)
    if tokens.shape[1] > 1:
        model.read(tokens[:, :-1], cache)
    logits: Tensor = model(tokens[:, -1:], cache=cache).logits
    return logits[:, -1]


class Generator:
    """Our models prefill in chunks. Others take a prompt whole: not every cache can resume."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.ours = isinstance(model, LengthwiseForCausalLM)
        self.native = self.ours and model.config.imported_from is None
        self.opening: list[int] = []  # the tokens that a prompt begins with

    @cached_property
    def longest(self) -> int | None:
        """The size of the model's table of positions. Without one, it can read any length."""
        stated = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if self.ours or not isinstance(stated, int):
            return None
        words = self.model.get_input_embeddings().weight
        tables = [m.weight for m in self.model.modules() if isinstance(m, nn.Embedding)]
        tables += [buffer for buffer in self.model.buffers() if buffer.ndim == 2]
        # Some tables keep a row or two for padding.
        fits = any(table is not words and 0 <= len(table) - stated <= 2 for table in tables)
        return stated if fits else None

    def check_length(self, tokens: int) -> None:
        if self.ours:
            self.model.model.check_room(1, tokens)
            return
        if self.longest is not None and tokens > self.longest:
            raise UserError(
                f"This model has {self.longest:,} positions, and would have to read {tokens:,} "
                "tokens. Use shorter ",
                Argument("lengths"),
                ".",
            )
        if tokens > (most := self._most_at_once()):
            raise UserError(
                f"This model reads a sequence whole, and at most {most:,} tokens fit on "
                f"{self.model.device}, not {tokens:,}. Use shorter ",
                Argument("lengths"),
                ".",
            )

    def _most_at_once(self) -> int:
        """An upper bound for another library's model, from its widest layer's input and output."""
        head = self.model.get_output_embeddings()
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear) and m is not head]
        hidden = self.model.get_input_embeddings().weight.shape[1]
        widest = max((m.in_features + m.out_features for m in layers), default=hidden)
        return int(hardware.memory(self.model.device) // (widest * self.model.dtype.itemsize))

    def end_tokens(self) -> list[int]:
        """Generation stops at any of them. A model's files need not agree on one."""
        config = self.model.config
        ends: list[int] = []
        for settings in (self.model.generation_config, config, config.get_text_config()):
            if (named := getattr(settings, "eos_token_id", None)) is not None:
                ends += [named] if isinstance(named, int) else named
        return sorted(set(ends))

    @torch.inference_mode()
    def continue_greedily(
        self,
        prompt: list[int],
        most: int,
        finished: Callable[[list[int]], bool],
        start: LengthwiseCache | None = None,
    ) -> list[int]:
        """Up to `most` new tokens, until the model ends or `finished` accepts those so far.

        `start` contains the first tokens of the prompt. It is copied, and not advanced.
        """
        tokens = torch.tensor([prompt], device=self.model.device)
        options = {}
        if start is not None:
            options[CACHE_NAME] = start.copy()
        elif self.ours and len(prompt) > 1:
            options[CACHE_NAME] = LengthwiseCache()
            self.model.read(tokens[:, :-1], options[CACHE_NAME])

        def stop(so_far: Tensor, scores: object, **_: object) -> Tensor:
            return so_far.new_tensor([finished(so_far[0, len(prompt) :].tolist())]).bool()

        output = self.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            stopping_criteria=[stop],
            **options,
        )
        return list(output[0, len(prompt) :].tolist())

    def generate(self, tokens: Tensor, **options: Any) -> Any:
        """With these options alone. Of the settings saved with the model, only its tokens count."""
        saved = self.model.generation_config
        self.model.generation_config = GenerationConfig(
            bos_token_id=saved.bos_token_id,
            eos_token_id=self.end_tokens() or None,
            pad_token_id=0,  # One sequence is never padded, but transformers warns without it.
        )
        try:
            return self.model.generate(tokens, **options)
        finally:
            self.model.generation_config = saved


class TextGenerator(Generator):
    """A model with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.encoder = Encoder(tokenizer)
        # Ours were trained with a start token. Another model has one if its tokenizer adds it.
        starts = self.native or tokenizer.encode("a")[0] == self.encoder.start
        self.opening = [self.encoder.start] if starts else []

    def end_tokens(self) -> list[int]:
        return sorted({*super().end_tokens(), self.encoder.end})

    def encode(self, text: str) -> list[int]:
        return self.encoder.encode([text])[0]

    def encode_long(self, text: str) -> list[int]:
        """A piece at a time: a tokenizer needs hundreds of bytes for each token of one text."""
        return [token for piece in cut([text], LONGEST_PIECE) for token in self.encode(piece.text)]

    def encode_prompt(self, document: str, prompt: str) -> list[int]:
        """A special token that the prompt spells is that token. In the document it stays text."""
        typed: list[int] = self.tokenizer.encode(
            prompt, add_special_tokens=False, split_special_tokens=False, verbose=False
        )
        added = self.tokenizer.added_tokens_decoder
        if any(token in added and added[token].special for token in typed):
            tokens = self.encode_long(document) + typed
        else:
            tokens = self.encode_long(document + prompt)  # A token may span the two.
        if not document and tokens[:1] == self.opening:
            return tokens or [self.encoder.start]
        return self.opening + tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))
