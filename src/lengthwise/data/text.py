"""From a recipe's text to a tokenizer, training windows and a validation part."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from lengthwise.data import tokenising
from lengthwise.data.documents import TextFiles, Texts, cut
from lengthwise.data.hub import Dataset
from lengthwise.data.records import Reading
from lengthwise.data.shards import Shards, ShardWriter, cached
from lengthwise.data.tokenizer import SMALLEST_VOCABULARY, Encoder, load_tokenizer, train_tokenizer
from lengthwise.data.windows import Windows
from lengthwise.errors import UserError
from lengthwise.progress import note
from lengthwise.settings import Paths, Settings

TOKENIZER_SAMPLE = 200_000_000  # characters
TRAINER_PIECE = 2**14  # The trainer holds 256 texts at a time, however long they are.


class ReadingSettings(Settings):
    column: str | None = Field(default=None, min_length=1)  # of records; None finds it
    encoding: str | None = None  # of files that are not Unicode

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding {name!r}. Try cp1252 or latin-1.") from None
        return name


class TextData(ReadingSettings):
    task: Literal["text"] = "text"
    paths: Paths = []
    dataset: Dataset | None = None  # read when there are no paths
    validation: Paths = []  # scored instead of a held-out part
    holdout: float = Field(default=0.02, gt=0, le=0.5)
    tokenizer: str | None = None  # a folder or a Hub name; None trains one
    vocab_size: int = Field(default=4096, ge=SMALLEST_VOCABULARY, le=2**20)  # of a trained one

    @property
    def unit(self) -> str:
        return "tokens"

    @property
    def metrics(self) -> list[str]:
        return ["perplexity", "bits_per_byte"]

    def check_length(self, length: int) -> None:
        """Text has windows of every length."""

    def open(self) -> tuple[TextFiles | Dataset, TextFiles | None]:
        """The text to train on, and any that is named for validation."""
        reading = Reading(self.column, self.encoding)
        text = TextFiles.find(self.paths, reading) if self.paths else self.dataset
        if text is None:
            raise UserError("This recipe trains on text. Pass --data with a text file or a folder.")
        return text, TextFiles.find(self.validation, reading) if self.validation else None


@dataclass(frozen=True)
class Corpus:
    tokenizer: PreTrainedTokenizerBase
    encoder: Encoder
    training: Windows
    validation: Shards


def prepare(data: TextData, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """Tokenise once. The same text and tokenizer later find their shards in the cache."""
    text, validation_files = data.open()
    share = 0 if validation_files else data.holdout
    key = f"{text.fingerprint} {share}"
    if tokenizer is None:
        tokenizer = load_tokenizer(data.tokenizer or _trained_tokenizer(text, share, key, data))
    encoder = Encoder(tokenizer)
    build = partial(tokenising.write, text=text, share=share, encoder=encoder)
    folder = cached("shards", (key, encoder.fingerprint), build)
    training = Windows(Shards(folder / "train"), folder.parent.name)
    if validation_files:
        return Corpus(tokenizer, encoder, training, prepare_scored(validation_files, encoder))
    return Corpus(tokenizer, encoder, training, Shards(folder / "validation"))


def prepare_scored(text: TextFiles | Texts, encoder: Encoder) -> Shards:
    """Shards that also hold each token's bytes."""

    def build(draft: Path) -> None:
        writer = ShardWriter(draft, encoder, scored=True)
        for piece in text.pieces():
            writer.add(piece)
        writer.finish()

    return Shards(cached("shards", ("scored", text.fingerprint, encoder.fingerprint), build))


def _trained_tokenizer(text: TextFiles | Dataset, share: float, key: str, data: TextData) -> str:
    def sample() -> Iterable[str]:
        characters = 0
        parts = [text] if isinstance(text, TextFiles) else text.parts()
        for piece, hold in chain.from_iterable(tokenising.split(part, share) for part in parts):
            if not hold:
                yield from (part.text for part in cut([piece.text], TRAINER_PIECE))
                characters += len(piece.text)
            if characters >= TOKENIZER_SAMPLE:
                return

    def build(draft: Path) -> None:
        note(f"Training a tokenizer of {data.vocab_size:,} tokens.")
        train_tokenizer(sample(), data.vocab_size).save_pretrained(draft)
        if isinstance(text, TextFiles):
            text.check_unchanged()

    return str(cached("tokenizer", (key, data.vocab_size), build))
