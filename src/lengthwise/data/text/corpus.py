"""From a recipe's text to a tokenizer, training windows and a validation part."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from lengthwise.config.settings import Paths, Settings
from lengthwise.data.batches import Batch
from lengthwise.data.source import DataSettings, Source
from lengthwise.data.text import splits
from lengthwise.data.text.cache import cached
from lengthwise.data.text.documents import TextFiles, Texts, cut
from lengthwise.data.text.fields import Reading
from lengthwise.data.text.hub import Dataset
from lengthwise.data.text.sample import python_manual
from lengthwise.data.text.shards import Shards, ShardWriter
from lengthwise.data.text.tokenizer import (
    SMALLEST_VOCABULARY,
    Encoder,
    load_tokenizer,
    train_tokenizer,
)
from lengthwise.data.text.windows import Windows
from lengthwise.errors import UserError
from lengthwise.files import absolute, local_or_named
from lengthwise.progress import note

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


class TextData(ReadingSettings, DataSettings):
    reads_text: ClassVar[bool] = True
    evaluator: ClassVar[str] = "perplexity"

    task: str = "text"
    paths: Paths = []
    dataset: Dataset | None = None  # read when there are no paths
    sample: bool = False  # with neither of those, the reference manual that comes with Python
    validation: Paths = []  # scored instead of a held-out part
    holdout: float = Field(default=0.02, gt=0, le=0.5)
    # How text is held out and cut into rows. Runs of format version 1 keep their 1.
    sampling: Literal[1, 2] = 2
    tokenizer: str | None = None  # a folder or a Hub name; None trains one
    vocab_size: int = Field(default=4096, ge=SMALLEST_VOCABULARY, le=2**20)  # of a trained one

    @property
    def metrics(self) -> list[str]:
        return ["perplexity", "bits_per_byte"]

    @property
    def planned_vocabulary(self) -> int:
        return self.vocab_size

    @property
    def default_score(self) -> str:
        return "perplexity"

    def with_paths(self, paths: list[str]) -> Self:
        update: dict[str, object] = {
            "paths": [absolute(path) for path in paths or self.paths],
            "validation": [absolute(path) for path in self.validation],
            "tokenizer": local_or_named(self.tokenizer),
        }
        if update["paths"]:
            update["dataset"] = None
        return self.model_copy(update=update)

    @property
    def pairs_lengths(self) -> bool:
        return self.sampling > 1

    def prepare(self, start: str | None = None) -> Source:
        return self.over(prepare(self, self.inherited_tokenizer(start)))

    def over(self, corpus: "Corpus") -> Source:
        """The source that these settings make of their tokenised text."""
        return corpus

    def inherited_tokenizer(self, start: str | None) -> PreTrainedTokenizerBase | None:
        return load_tokenizer(start) if start and not self.tokenizer else None

    @property
    def held(self) -> splits.Holdout:
        return splits.Holdout(0 if self.validation else self.holdout, self.sampling)

    @property
    def has_text(self) -> bool:
        return bool(self.paths or self.dataset or self.sample)

    def open(self) -> tuple[TextFiles | Dataset, TextFiles | None]:
        """The text to train on, and any that is named for validation."""
        reading = Reading(self.column, self.encoding)
        text = TextFiles.find(self.paths, reading) if self.paths else self.dataset
        if text is None and self.sample:
            text = TextFiles.find([python_manual()])
        if text is None:
            raise UserError("This recipe trains on text. Pass `data` with a text file or a folder.")
        return text, TextFiles.find(self.validation, reading) if self.validation else None


@dataclass(frozen=True)
class Corpus:
    tokenizer: PreTrainedTokenizerBase
    encoder: Encoder
    training: Windows
    validation: Shards
    summary: list[str]

    @property
    def fingerprint(self) -> str:
        return self.training.fingerprint

    @property
    def vocab_size(self) -> int:
        return self.encoder.vocab_size

    @property
    def held_out(self) -> dict[str, Shards]:
        return {"validation": self.validation}

    def batch(self, seed: int, step: int, rows: int, length: int, pair: int | None = None) -> Batch:
        return self.training.batch(seed, step, rows, length, pair)


def prepare(data: TextData, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """Tokenise once. The same text and tokenizer later find their shards in the cache."""
    text, validation_files = data.open()
    holdout = data.held
    key = f"{text.fingerprint} {holdout.key}"
    if tokenizer is None:
        tokenizer = _tokenizer(text, data)
    encoder = Encoder(tokenizer)
    build = partial(splits.write, text=text, holdout=holdout, encoder=encoder)
    folder = cached("shards", (key, encoder.fingerprint), build, _check_split)
    training = Windows(Shards(folder / "train"), folder.parent.name)
    if validation_files:
        validation = prepare_scored(validation_files, encoder)
    else:
        validation = Shards(folder / "validation", origin=f"held out of {key}")
    sizes = (
        f"Tokens: {len(training.shards.tokens):,} to train on, and {len(validation.tokens):,} to "
        "validate on."
    )
    return Corpus(tokenizer, encoder, training, validation, [*text.summary(), sizes])


def _check_split(folder: Path) -> None:
    for part in ("train", "validation"):
        Shards(folder / part)


def prepare_scored(text: TextFiles | Texts, encoder: Encoder) -> Shards:
    """Shards that also hold each token's bytes."""

    def build(draft: Path) -> None:
        writer = ShardWriter(draft, encoder, scored=True)
        for piece in text.pieces():
            writer.add(piece)
        writer.finish()

    key = "scored", text.fingerprint, encoder.fingerprint
    return Shards(cached("shards", key, build, Shards), origin=text.fingerprint)


def tokenizer_for(data: TextData) -> PreTrainedTokenizerBase:
    return _tokenizer(data.open()[0], data)


def _tokenizer(text: TextFiles | Dataset, data: TextData) -> PreTrainedTokenizerBase:
    if data.tokenizer:
        return load_tokenizer(data.tokenizer)

    def sample() -> Iterable[str]:
        characters = 0
        parts = [text] if isinstance(text, TextFiles) else text.parts()
        for piece, hold in chain.from_iterable(splits.split(part, data.held) for part in parts):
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

    key = f"{text.fingerprint} {data.held.key}", data.vocab_size
    return load_tokenizer(str(cached("tokenizer", key, build)))
