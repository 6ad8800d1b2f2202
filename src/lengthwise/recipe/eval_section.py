"""The `eval` section of a recipe."""

from pydantic import Field, PositiveInt

from lengthwise.config.settings import Length, Settings
from lengthwise.evaluate.options import Changes


class FurtherTask(Settings):
    """Any task or suite of `evaluate` that needs only the run's own validation text."""

    task: str
    lengths: list[Length] | None = Field(default=None, min_length=1)  # None is the task's usual
    limit: PositiveInt | None = None


class EvalSettings(Settings):
    lengths: list[Length] | None = None  # None is 1, 2, 4 and 8 times the training length
    limit: PositiveInt | None = None
    conditions: list[Changes] = Field(default=[Changes()], min_length=1)
    probes: bool = False
    tasks: list[FurtherTask] = []

    def lengths_for(self, training_length: int) -> list[int]:
        if self.lengths is None:
            return [training_length * factor for factor in (1, 2, 4, 8)]
        return sorted(set(self.lengths))
