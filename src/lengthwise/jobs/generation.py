"""``lengthwise generate``."""

import os
from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from transformers import PreTrainedTokenizerBase, TextStreamer

from lengthwise import hardware
from lengthwise.data.tokenizer import load_tokenizer
from lengthwise.evaluate.reader import TextReader
from lengthwise.evaluate.settings import Options
from lengthwise.files import PathLike
from lengthwise.jobs import scoring
from lengthwise.models.loading import locate
from lengthwise.settings import Settings, validate


class _Sampling(Settings):
    max_new_tokens: PositiveInt
    temperature: NonNegativeFloat
    top_p: float = Field(gt=0, le=1)
    seed: int | None = Field(ge=0, lt=2**63)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, write: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.write(text)


def generate(
    model: PathLike,
    prompt: str = "",
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int | None = None,
    changes: dict[str, Any] | None = None,
    stream: Callable[[str], object] | None = None,
) -> str:
    """Continue a prompt, and return it with the new text.

    Args:
        temperature: 0 always takes the likeliest token.
        changes: Test-time changes, as for `evaluate`.
        stream: Called with the prompt, and then with each word as it is made.
    """
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    validate(_Sampling, {**given, "seed": seed})
    options, source = validate(Options, changes or {}), locate(os.fspath(model))
    net: Any
    net, dtype = scoring.open_model(source, options)
    tokenizer = load_tokenizer(source)
    reader = TextReader(net, tokenizer)
    ids = reader.opening + reader.encode(prompt) or [reader.encoder.start]
    tokens = torch.tensor([ids], device=net.device)

    with options.applied(net), hardware.autocast(net.device, dtype), torch.random.fork_rng():
        torch.manual_seed(torch.seed() if seed is None else seed)
        tokens = net.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            streamer=stream and _Streamer(tokenizer, stream),
            do_sample=temperature > 0,
            **({**given, "top_k": 0} if temperature > 0 else {"max_new_tokens": max_new_tokens}),
        )
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))
