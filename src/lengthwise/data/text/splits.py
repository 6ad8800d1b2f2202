"""Text to training and validation shards. A data set's files go in parallel, and resume."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

from lengthwise.data.text.documents import LONGEST_PIECE, Piece, TextFiles
from lengthwise.data.text.hub import Dataset, Part
from lengthwise.data.text.shards import UNFINISHED, Shards, ShardWriter
from lengthwise.data.text.tokenizer import Encoder
from lengthwise.errors import UserError
from lengthwise.files import new_folder, remove_drafts
from lengthwise.progress import note, track

MOST_HELD_OUT = 8_000_000  # characters
# Files that are read at a time. They share the tokenizer's threads, of which each core has one.
STREAMS = 4


def split(text: TextFiles | Part, share: float) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is held out: those are spread evenly through the text."""
    size = LONGEST_PIECE
    if share and isinstance(text, TextFiles):
        size = max(16, min(size, int(text.characters * share / 4)))
    seen, held, was_held = 0, 0, False
    for piece in text.pieces(size):
        seen += len(piece.text)
        hold = held + len(piece.text) <= min(share * seen, MOST_HELD_OUT)
        if hold:
            held += len(piece.text)
        # What follows a gap must not pass for the continuation of what came before it.
        yield Piece(piece.text, piece.first or hold != was_held), hold
        was_held = hold


def write(folder: Path, text: TextFiles | Dataset, share: float, encoder: Encoder) -> None:
    """Fill ``folder/train`` and ``folder/validation``."""
    training, validation = _writers(folder, encoder)
    if isinstance(text, TextFiles):
        with track("Tokenising", text.characters) as advance:
            for piece, hold in split(text, share):
                (validation if hold else training).add(piece)
                advance(len(piece.text), "")
    else:
        held = 0
        for part in _write_parts(folder.parent / UNFINISHED, text, share, encoder):
            training.add_shards(Shards(part / "train"))
            own = Shards(part / "validation")
            if not held or held + own.bytes.sum() <= MOST_HELD_OUT:
                validation.add_shards(own)
                held += int(own.bytes.sum())
            else:
                training.add_shards(own)
    training.finish()
    validation.finish()
    if not training.documents or (share and not validation.documents):
        raise UserError(
            f"There is too little text to train on and to hold out {share:.0%} of. Give more, or "
            "name other text to score in data.validation."
        )


def _writers(folder: Path, encoder: Encoder) -> tuple[ShardWriter, ShardWriter]:
    training = ShardWriter(folder / "train", encoder, scored=False)
    return training, ShardWriter(folder / "validation", encoder, scored=True)


def _write_parts(home: Path, dataset: Dataset, share: float, encoder: Encoder) -> list[Path]:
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
                for piece, hold in split(part, share):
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
