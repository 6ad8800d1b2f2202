"""Tasks that end in questions. A later question is scored after the model's own answers."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lengthwise.config.settings import Size
from lengthwise.data.tasks.task import Examples, Task
from lengthwise.tokens import IGNORE

RANKS_AT_ONCE = 2**22

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Questions:
    tokens: Tensor  # [B, T], with the right answers in place
    answers: list[tuple[str, int]]  # each answer's kind and position, in order


class QuestionTask(Task):
    """Only the answers are trained on."""

    evaluator: ClassVar[str] = "answers"

    queries: Size = 8  # in a training example; a scored one has a single query

    def ask(self, rng: np.random.Generator, rows: int, length: int, queries: int) -> Questions:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, rows: int, length: int) -> Examples:
        asked = self.ask(rng, rows, length, self.queries)
        positions = [position for _, position in asked.answers]
        tokens = asked.tokens.numpy()
        targets = np.full_like(tokens, IGNORE)
        targets[:, positions] = tokens[:, positions]
        # More queries only lower the noise. At full weight they would drown the other answers.
        counts = Counter(kind for kind, _ in asked.answers)
        weights = np.zeros(targets.shape, np.float32)
        weights[:, positions] = [1 / counts[kind] for kind, _ in asked.answers]
        return Examples(tokens[:, :-1], targets[:, 1:], weights[:, 1:])


def distinct(rng: np.random.Generator, rows: int, count: int, choices: int) -> Ids:
    """[rows, count] numbers below `choices`, in random order, with no repeat in a row."""
    numbers = np.empty((rows, count), np.int64)
    step = max(1, RANKS_AT_ONCE // choices)
    for first in range(0, rows, step):
        ranks = rng.random((min(step, rows - first), choices))
        chosen = np.argpartition(ranks, count - 1, axis=1)[:, :count]
        order = np.take_along_axis(ranks, chosen, 1).argsort(1)
        numbers[first : first + step] = np.take_along_axis(chosen, order, 1)
    return numbers


def questions(rng: np.random.Generator, keys: Ids, values: Ids, count: int) -> Ids:
    """``key value`` for up to `count` of each row's pairs. None is asked twice."""
    rows, pairs = keys.shape
    asked = distinct(rng, rows, min(count, pairs), pairs)
    both = [np.take_along_axis(x, asked, 1) for x in (keys, values)]
    return np.stack(both, -1).reshape(rows, -1)
