"""Word problems: the product so far, after each of a row of a group's elements.

    inputs     <bos>  g₁  g₂    g₃      …
    targets           g₁  g₁g₂  g₁g₂g₃  …

The length counts the elements. Their tokens are their numbers, and <bos> comes after them.
"""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lengthwise.data.tasks import groups
from lengthwise.data.tasks.task import Examples, Task
from lengthwise.tokens import IGNORE


class WordProblem(Task):
    task: Literal["word_problem", "parity"]
    group: groups.Group = "Z2"
    moved: int | None = Field(default=None, ge=2)  # the most points that an input permutation moves

    @model_validator(mode="after")
    def _has_its_group(self) -> Self:
        if self.task == "parity" and self.group != "Z2":
            raise ValueError(f"parity is the group Z2. For {self.group}, use task: word_problem.")
        if self.task == "word_problem" and "group" not in self.model_fields_set:
            raise ValueError("word_problem needs a group, such as Z5, S3, S4, A5 or S5.")
        return self

    @model_validator(mode="after")
    def _has_elements(self) -> Self:
        if self.moved is None:
            return self
        if self.group not in groups.PERMUTATION_GROUPS:
            raise ValueError(f"moved is for a group of permutations, and {self.group} is none.")
        if len(groups.moving_at_most(self.group, self.moved)) == 1:
            raise ValueError(f"{self.group} has no swaps, so moved must be at least 3.")
        return self

    @property
    def vocab_size(self) -> int:
        return len(groups.products(self.group)) + 1

    @property
    def unit(self) -> str:
        return "elements"

    def draw(self, rng: np.random.Generator, rows: int, length: int) -> Examples:
        order = self.vocab_size - 1
        allowed = groups.moving_at_most(self.group, self.moved) if self.moved else np.arange(order)
        elements = allowed[rng.integers(len(allowed), size=(rows, length))]
        products = groups.running_products(self.group, elements)
        first = (0, 0), (1, 0)
        return Examples(
            np.pad(elements, first, constant_values=order),
            np.pad(products, first, constant_values=IGNORE),
        )
