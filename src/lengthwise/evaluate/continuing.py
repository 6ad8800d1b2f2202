"""Continues a prompt with a saved model."""

from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from transformers import PreTrainedTokenizerBase, TextStreamer

from lengthwise import hardware
from lengthwise.config.settings import Settings
from lengthwise.data.text.tokenizer import load_tokenizer
from lengthwise.evaluate import subject
from lengthwise.evaluate.options import Options
from lengthwise.evaluate.reader import TextReader


class Sampling(Settings):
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


def continue_text(
    source: str,
    prompt: str,
    sampling: Sampling,
    options: Options,
    stream: Callable[[str], object] | None,
) -> str:
    model, dtype = subject.open_model(source, options)
    tokenizer = load_tokenizer(source)
    reader = TextReader(model, tokenizer)
    ids = reader.opening + reader.encode(prompt) or [reader.encoder.start]
    tokens = torch.tensor([ids], device=model.device)
    sampled = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}

    with options.applied(model), hardware.autocast(model.device, dtype), torch.random.fork_rng():
        torch.manual_seed(torch.seed() if sampling.seed is None else sampling.seed)
        tokens = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            streamer=stream and _Streamer(tokenizer, stream),
            max_new_tokens=sampling.max_new_tokens,
            do_sample=sampling.temperature > 0,
            **(sampled if sampling.temperature > 0 else {}),
        )
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))
