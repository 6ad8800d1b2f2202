"""A recipe composes the settings of each package, and checks that they fit together."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from lengthwise.data import DataSettings, TextData
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate.settings import EvalSettings
from lengthwise.models.config import Architecture
from lengthwise.models.layers import check_layers
from lengthwise.nn.curvature import CCQOptions
from lengthwise.recipe.files import FORMAT_VERSION
from lengthwise.settings import Settings
from lengthwise.train.settings import TrainSettings
from lengthwise.yaml_text import format_yaml

ArmName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}$")]  # also a folder's
Seed = Annotated[NonNegativeInt, Field(lt=2**63)]


class ModelSettings(Architecture):
    init_from: str | None = None  # a trained model: its shape, weights and tokenizer are used
    add_ccq: bool | CCQOptions = False


class Study(Settings):
    seeds: list[Seed] | None = Field(default=None, min_length=1)  # None is the recipe's seed
    arms: dict[ArmName, dict[str, Any]] = {}  # changes, as dotted keys and their values
    only: list[str] | None = None  # the arms to keep, of these and of an extended recipe's


class Recipe(Settings):
    version: int = FORMAT_VERSION
    name: str
    arm: ArmName | None = None  # the arm of a study that has been applied
    seed: Seed = 0
    model: ModelSettings = ModelSettings()
    data: DataSettings = TextData()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    study: Study = Study()

    @field_validator("data", mode="before")
    @classmethod
    def _is_text_by_default(cls, data: object) -> object:
        return {"task": "text", **data} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        train, data = self.train, self.data
        if self.model.init_from is None:
            check_layers(self.model.layers, self.model.hidden_size, "model.layers")
        shortest = [train.min_length, train.curriculum.start if train.curriculum else None]
        for length in filter(None, [*shortest, *train.lengths, *self.eval_lengths]):
            data.check_length(length)
        for goal in filter(None, [train.curriculum, *(phase.until for phase in train.phases)]):
            if goal.metric not in data.metrics:
                hint = suggest(goal.metric, data.metrics)
                raise UserError(f"Validation on this data has no metric {goal.metric!r}. {hint}")
        if self.eval.probes and isinstance(data, TextData):
            raise UserError(
                "eval.probes needs a generated task. On text, use: eval --task geometry"
            )
        return self

    @property
    def label(self) -> str:
        return self.arm or self.name

    @property
    def training_length(self) -> int:
        return max(self.train.lengths)

    @property
    def eval_lengths(self) -> list[int]:
        return self.eval.lengths_for(self.training_length)

    def resolved(self) -> dict[str, Any]:
        """Every setting of one run, defaults included."""
        unused = set(Architecture.model_fields) if self.model.init_from else set()
        return self.model_dump(mode="json", exclude={"study": True, "model": unused})

    def to_yaml(self) -> str:
        return format_yaml(self.resolved())
