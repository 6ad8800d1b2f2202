"""A generated task: sequences of any length, drawn afresh, with a target for any position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from lengthwise.config.settings import validate
from lengthwise.data.batches import Batch, generator
from lengthwise.data.source import DataSettings
from lengthwise.data.text import sketches
from lengthwise.data.text.shards import Shards
from lengthwise.errors import UserError
from lengthwise.tokens import IGNORE


@dataclass(frozen=True)
class Examples:
    """Sequences of a task, as arrays or tensors of one shape, [B, T]."""

    inputs: Any  # token ids
    targets: Any  # what each position should predict, or -100 for nothing
    weights: Any = None  # how much each target counts in the loss, where not all count 1


class Task(DataSettings):
    """A subclass writes `vocab_size` and `draw`. Its annotated fields are its settings.

    It is scored as `accuracy`, over the targets, and as `exact_accuracy`, over the sequences.
    """

    evaluator: ClassVar[str] = "targets"
    # It is its own source, with no text.
    tokenizer: ClassVar[None] = None
    held_out: ClassVar[Mapping[str, Shards]] = {}
    tuning_text: ClassVar[None] = None
    text_sketch: ClassVar[sketches.Sketch] = sketches.empty()
    summary: ClassVar[list[str]] = []

    task: str = ""  # The recipe gives the name.

    if TYPE_CHECKING:  # A subclass may make it a field.

        @property
        def vocab_size(self) -> int: ...

    def draw(self, rng: np.random.Generator, rows: int, length: int) -> Examples:
        """Take all randomness from `rng`, so that a resumed run meets the same examples."""
        raise NotImplementedError

    @property
    def metrics(self) -> list[str]:
        return ["accuracy", "exact_accuracy"]

    @property
    def planned_vocabulary(self) -> int:
        return self.vocab_size

    @property
    def fingerprint(self) -> str:
        return self.task  # The recipe contains all the rest.

    def prepare(self, start: str | None = None) -> Self:
        return self

    def changed(self, settings: Mapping[str, Any], where: str) -> Self:
        if not settings:
            return self
        if "task" in settings:
            raise UserError(f"{where} can change the task's settings, but not the task.")
        task = validate(type(self), {**self.model_dump(), **settings}, where)
        if task.vocab_size != self.vocab_size:
            raise UserError(
                f"{where} would give the task {task.vocab_size:,} kinds of token, but the model "
                f"has {self.vocab_size:,}. Change only settings that keep the vocabulary."
            )
        return task

    def row_tokens(self, length: int) -> int:
        return self.batch(0, 0, 1, length).inputs.shape[1]

    def adjusted(self, mix: Mapping[str, float], task_settings: Mapping[str, int]) -> Self:
        return self.changed(task_settings, "train.task_curriculum")

    def batch(self, seed: int, step: int, rows: int, length: int, pair: int | None = None) -> Batch:
        return self.checked(generator("train", seed, step), rows, length)

    def checked(self, rng: np.random.Generator, rows: int, length: int) -> Batch:
        """What `draw` gives, as tensors that the model can take."""
        examples = self.draw(rng, rows, length)
        who = f"{type(self).__name__}.draw"
        if not isinstance(examples, Examples):
            raise UserError(f"{who} must return Examples, got {type(examples).__name__}.")
        inputs, targets = _tensor(examples.inputs), _tensor(examples.targets)
        weights = None if examples.weights is None else _tensor(examples.weights).float()
        shapes = [list(x.shape) for x in (inputs, targets, weights) if x is not None]
        if inputs.ndim != 2 or len(inputs) != rows or shapes.count(shapes[0]) < len(shapes):
            raise UserError(f"{who} must give arrays of one shape, [{rows}, T], got {shapes}.")
        if inputs.is_floating_point() or targets.is_floating_point():
            raise UserError(f"{who} must give integers, got {inputs.dtype} and {targets.dtype}.")
        inputs, targets = inputs.long(), targets.long()
        for name, ids in (("an input", inputs), ("a target", targets[targets != IGNORE])):
            if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).numel():
                raise UserError(
                    f"{who} gave {name} of {int(outside[0])}, but vocab_size is {self.vocab_size}. "
                    f"Tokens count from 0, and {IGNORE} stands for no target."
                )
        return Batch(inputs, targets, weights=weights)


def _tensor(values: Any) -> Tensor:
    """A reversed view of an array has strides that torch refuses, so arrays are copied."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
