"""Key-value recall among distractors.

    <bos> filler … k v filler … k v filler … <recall> k v

The length counts the tokens between <bos> and <recall>. Token ids are the two markers, then the
keys, the values and the filler words.
"""

from typing import Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator

from lengthwise.data.task import Examples, Task, distinct, questions
from lengthwise.errors import UserError

BOS, RECALL, FIRST_KEY = range(3)


class RecallTask(Task):
    task: Literal["recall"]
    pairs: PositiveInt = 8
    keys: PositiveInt = 128
    values: PositiveInt = 64
    fillers: PositiveInt = 256  # drawn by Zipf's law, like words

    @model_validator(mode="after")
    def _has_enough_keys(self) -> Self:
        if self.keys < self.pairs:
            raise ValueError(f"{self.pairs} pairs need as many distinct keys, got {self.keys}.")
        return self

    @property
    def vocab_size(self) -> int:
        return FIRST_KEY + self.keys + self.values + self.fillers

    @property
    def unit(self) -> str:
        return "tokens"

    @property
    def metrics(self) -> list[str]:
        return ["recall_accuracy"]

    def check_length(self, length: int) -> None:
        if length < 2 * self.pairs:
            raise UserError(
                f"A length of {length} cannot hold {self.pairs} key-value pairs. "
                f"Use at least {2 * self.pairs}, or lower data.pairs."
            )

    def draw(self, rng: np.random.Generator, rows: int, length: int, queries: int) -> Examples:
        self.check_length(length)
        first_value = FIRST_KEY + self.keys
        keys = FIRST_KEY + distinct(rng, rows, self.pairs, self.keys)
        values = first_value + rng.integers(self.values, size=keys.shape)
        weights = 1 / np.arange(1, self.fillers + 1)
        words = rng.choice(self.fillers, (rows, length), p=weights / weights.sum())
        context = first_value + self.values + words

        # Choose places as if a pair were one token, then make room for each value.
        places = np.sort(distinct(rng, rows, self.pairs, length - self.pairs), 1)
        places += np.arange(self.pairs)
        np.put_along_axis(context, places, keys, 1)
        np.put_along_axis(context, places + 1, values, 1)

        bos, recall = np.full((rows, 1), BOS), np.full((rows, 1), RECALL)
        tokens = np.hstack([bos, context, recall, questions(rng, keys, values, queries)])
        answers = [("recall", position) for position in range(length + 3, tokens.shape[1], 2)]
        return Examples(torch.from_numpy(tokens), answers)
