"""Text to training and validation shards. A data set's files go in parallel, and resume."""

import math
import random
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from lengthwise.data.text.cache import UNFINISHED
from lengthwise.data.text.documents import LONGEST_PIECE, Piece, TextFiles
from lengthwise.data.text.hub import Dataset, Part
from lengthwise.data.text.shards import Shards, ShardWriter
from lengthwise.data.text.tokenizer import Encoder
from lengthwise.errors import UserError
from lengthwise.files import new_folder, remove_drafts
from lengthwise.progress import note, track

MOST_HELD_OUT = 8_000_000  # characters
# Files that are read at a time. They share the tokenizer's threads, of which each core has one.
STREAMS = 4


class Holdout(NamedTuple):
    share: float
    sampling: int  # the version of the method

    @property
    def key(self) -> str:
        return f"{self.share}" if self.sampling == 1 or not self.share else f"{self.share} fairly"


def split(text: TextFiles | Part, holdout: Holdout) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is held out: those are spread evenly through the text."""
    choose, was_held = _by_room if holdout.sampling == 1 else _fairly, False
    for piece, hold in choose(text, holdout.share):
        # What follows a gap must not pass for the continuation of what came before it.
        yield Piece(piece.text, piece.first or hold != was_held), hold
        was_held = hold


def _fairly(text: TextFiles | Part, share: float) -> Iterator[tuple[Piece, bool]]:
    """One piece at random from every 1 / share of them, so that its length plays no part."""
    size = _piece_size(text, share)
    if isinstance(text, TextFiles):
        if text.tally.documents * share >= 2:  # There are enough documents to take them whole.
            size = min(LONGEST_PIECE, max(size, int(text.characters * share)))
        share = min(share, MOST_HELD_OUT / text.characters)
    draw, stretch, room = random.Random(0), 0, MOST_HELD_OUT
    chosen = draw.random() / share if share else math.inf
    for number, piece in enumerate(text.pieces(size), 1):
        if hold := number > chosen:
            stretch, room = stretch + 1, room - len(piece.text)
            chosen = (stretch + draw.random()) / share
        yield piece, hold and room >= 0


def _by_room(text: TextFiles | Part, share: float) -> Iterator[tuple[Piece, bool]]:
    """Each piece that fits in the share so far, which favours short ones. Older runs need it."""
    seen = held = 0
    for piece in text.pieces(_piece_size(text, share)):
        seen += len(piece.text)
        if hold := held + len(piece.text) <= min(share * seen, MOST_HELD_OUT):
            held += len(piece.text)
        yield piece, hold


def _piece_size(text: TextFiles | Part, share: float) -> int:
    if share and isinstance(text, TextFiles):
        return max(16, min(LONGEST_PIECE, int(text.characters * share / 4)))
    return LONGEST_PIECE


def write(folder: Path, text: TextFiles | Dataset, holdout: Holdout, encoder: Encoder) -> None:
    """Fill ``folder/train`` and ``folder/validation``."""
    training, validation = _writers(folder, encoder)
    if isinstance(text, TextFiles):
        with track("Tokenising", text.characters) as advance:
            for piece, hold in split(text, holdout):
                (validation if hold else training).add(piece)
                advance(len(piece.text), "")
    else:
        held = 0
        for part in _write_parts(folder.parent / UNFINISHED, text, holdout, encoder):
            training.add_shards(Shards(part / "train"))
            own = Shards(part / "validation")
            if not held or held + own.bytes.sum() <= MOST_HELD_OUT:
                validation.add_shards(own)
                held += int(own.bytes.sum())
            else:
                training.add_shards(own)
    training.finish()
    validation.finish()
    if not training.documents or (holdout.share and not validation.documents):
        raise UserError(
            f"There is too little text to train on and to hold out {holdout.share:.0%} of. Give "
            "more, or "
            "name other text to score in data.validation."
        )


def _writers(folder: Path, encoder: Encoder) -> tuple[ShardWriter, ShardWriter]:
    training = ShardWriter(folder / "train", encoder, scored=False)
    return training, ShardWriter(folder / "validation", encoder, scored=True)


def _write_parts(home: Path, dataset: Dataset, holdout: Holdout, encoder: Encoder) -> list[Path]:
    """The folders of the first parts that reach `max_tokens`, whichever finish first."""
    parts, wanted = dataset.parts(), dataset.max_tokens or math.inf
    folders = [home / f"{part.index}-of-{len(parts)}" for part in parts]
    remove_drafts(home)
    if done := sum(folder.is_dir() for folder in folders):
        note(f"Resuming: {done:,} of the {len(parts):,} parts of {dataset.name} are tokenised.")
    stop, lock = threading.Event(), threading.Lock()

    def work(part: Part, folder: Path) -> int:
        if folder.is_dir():
            report(len(Shards(folder / "train").tokens))
        else:
            with new_folder(folder) as draft:
                training, validation = _writers(draft, encoder)
                for piece, hold in split(part, holdout):
                    if stop.is_set():
                        raise CancelledError
                    before = training.tokens
                    (validation if hold else training).add(piece)
                    report(training.tokens - before)
                    if training.tokens >= wanted:
                        break
                training.finish()
                validation.finish()
        return len(Shards(folder / "train").tokens)

    def report(tokens: int) -> None:
        if tokens:
            with lock:
                advance(tokens, "")

    with track("Tokenising", dataset.max_tokens) as advance, ThreadPoolExecutor(STREAMS) as pool:
        try:
            for used, total in enumerate(accumulate(pool.map(work, parts, folders)), 1):
                if total >= wanted:
                    return folders[:used]
            return folders
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
