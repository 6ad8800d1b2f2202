"""What generated tasks have in common."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from lengthwise.data.batches import IGNORE, Batch, generator
from lengthwise.settings import Settings


@dataclass(frozen=True)
class Examples:
    tokens: Tensor  # [B, T], with the right answers in place
    answers: list[tuple[str, int]]  # each answer's kind and position, in order


class Task(Settings):
    """Examples of any length, drawn afresh. Only the answers are trained on."""

    task: str
    queries: PositiveInt = 8  # in a training example; a scored one has a single query

    @property
    def vocab_size(self) -> int:
        raise NotImplementedError

    @property
    def unit(self) -> str:
        """What a length counts."""
        raise NotImplementedError

    @property
    def metrics(self) -> list[str]:
        raise NotImplementedError

    def check_length(self, length: int) -> None:
        """Raise a UserError if no example has this length."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, rows: int, length: int, queries: int) -> Examples:
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        return self.task  # The recipe holds all the rest.

    def batch(self, seed: int, step: int, rows: int, length: int) -> Batch:
        examples = self.draw(generator("train", seed, step), rows, length, self.queries)
        positions = [position for _, position in examples.answers]
        targets = torch.full_like(examples.tokens, IGNORE)
        targets[:, positions] = examples.tokens[:, positions]
        # More queries only lower the noise. At full weight they would drown the other answers.
        counts = Counter(kind for kind, _ in examples.answers)
        weights = torch.zeros(targets.shape)
        weights[:, positions] = torch.tensor([1 / counts[kind] for kind, _ in examples.answers])
        return Batch(examples.tokens[:, :-1], targets[:, 1:], weights=weights[:, 1:])


def distinct(rng: np.random.Generator, rows: int, count: int, choices: int) -> NDArray[np.int64]:
    """[rows, count] numbers below `choices`, in random order, with no repeat in a row."""
    ranks = rng.random((rows, choices))
    chosen = np.argpartition(ranks, count - 1, axis=1)[:, :count]
    return np.take_along_axis(chosen, np.take_along_axis(ranks, chosen, 1).argsort(1), 1)


def questions(
    rng: np.random.Generator, keys: NDArray[np.int64], values: NDArray[np.int64], count: int
) -> NDArray[np.int64]:
    """``key value`` for up to `count` of each row's pairs. None is asked twice."""
    rows, pairs = keys.shape
    asked = distinct(rng, rows, min(count, pairs), pairs)
    both = [np.take_along_axis(x, asked, 1) for x in (keys, values)]
    return np.stack(both, -1).reshape(rows, -1)
