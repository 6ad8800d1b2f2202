"""From a recipe's text to a tokenizer, training windows and a validation part."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from lengthwise.data.documents import LONGEST_PIECE, Piece, TextFiles, Texts
from lengthwise.data.hub import Dataset
from lengthwise.data.shards import Shards, ShardWriter, cached
from lengthwise.data.tokenizer import SMALLEST_VOCABULARY, Encoder, load_tokenizer, train_tokenizer
from lengthwise.data.windows import Windows
from lengthwise.errors import UserError
from lengthwise.progress import note, track
from lengthwise.settings import Paths, Settings

MOST_HELD_OUT = 8_000_000  # characters
TOKENIZER_SAMPLE = 200_000_000  # characters


class TextData(Settings):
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

    def open(self) -> TextFiles | Dataset:
        text = TextFiles.find(self.paths) if self.paths else self.dataset
        if text is None:
            raise UserError("This recipe trains on text. Pass --data with a text file or a folder.")
        return text


@dataclass(frozen=True)
class Corpus:
    tokenizer: PreTrainedTokenizerBase
    encoder: Encoder
    training: Windows
    validation: Shards


def prepare(data: TextData, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """Tokenise once. The same text and tokenizer later find their shards in the cache."""
    text = data.open()
    validation_files = TextFiles.find(data.validation) if data.validation else None
    share = 0 if validation_files else data.holdout
    key = f"{text.fingerprint} {share}"
    if tokenizer is None:
        tokenizer = load_tokenizer(data.tokenizer or _trained_tokenizer(text, share, key, data))
    encoder = Encoder(tokenizer)
    folder = cached(
        "shards", (key, encoder.fingerprint), lambda draft: _write(draft, text, share, encoder)
    )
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


def _split(text: TextFiles | Dataset, share: float) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is held out: those are spread evenly through the text."""
    size = LONGEST_PIECE
    if share and isinstance(text, TextFiles):
        size = max(16, min(size, int(text.characters * share / 4)))
    seen, held, was_held = 0, 0, False
    for piece in text.pieces(size):
        seen += len(piece.text)
        hold = held + len(piece.text) <= min(share * seen, MOST_HELD_OUT)
        held += hold * len(piece.text)
        # What follows a gap must not pass for the continuation of what came before it.
        yield Piece(piece.text, piece.first or hold != was_held), hold
        was_held = hold


def _trained_tokenizer(text: TextFiles | Dataset, share: float, key: str, data: TextData) -> str:
    def sample() -> Iterable[str]:
        characters = 0
        for piece, hold in _split(text, share):
            if not hold:
                yield piece.text
                characters += len(piece.text)
            if characters >= TOKENIZER_SAMPLE:
                return

    def build(draft: Path) -> None:
        note(f"Training a tokenizer of {data.vocab_size:,} tokens.")
        train_tokenizer(sample(), data.vocab_size).save_pretrained(draft)

    return str(cached("tokenizer", (key, data.vocab_size), build))


def _write(folder: Path, text: TextFiles | Dataset, share: float, encoder: Encoder) -> None:
    training = ShardWriter(folder / "train", encoder, scored=False)
    validation = ShardWriter(folder / "validation", encoder, scored=True)
    files = isinstance(text, TextFiles)
    total = text.characters if isinstance(text, TextFiles) else text.max_tokens
    with track("Tokenising", total) as advance:
        for piece, hold in _split(text, share):
            before = training.tokens
            (validation if hold else training).add(piece)
            advance(len(piece.text) if files else training.tokens - before, "")
            if not files and total and training.tokens >= total:
                break
    training.finish()
    validation.finish()
    if not training.documents or (share and not validation.documents):
        raise UserError(
            f"There is too little text to train on and to hold out {share:.0%} of. Give more, or "
            "name other text to score in data.validation."
        )
