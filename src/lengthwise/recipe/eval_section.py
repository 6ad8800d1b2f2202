"""The `eval` section of a recipe."""

from pydantic import Field, PositiveInt

from lengthwise.config.settings import Length, Settings
from lengthwise.evaluate.options import Changes


class EvalSettings(Settings):
    lengths: list[Length] | None = None  # None is 1, 2, 4 and 8 times the training length
    limit: PositiveInt | None = None
    conditions: list[Changes] = Field(default=[Changes()], min_length=1)
    probes: bool = False

    def lengths_for(self, training_length: int) -> list[int]:
        if self.lengths is None:
            return [training_length * factor for factor in (1, 2, 4, 8)]
        return sorted(set(self.lengths))
