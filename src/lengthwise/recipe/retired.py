"""Takes out of a run's settings what only files of earlier format versions may contain."""

from typing import Any

from lengthwise.config.overrides import value_at
from lengthwise.errors import UserError
from lengthwise.models.config import Architecture
from lengthwise.models.layers import without_idle_options
from lengthwise.recipe.layers import Layer, last_to_set


def drop_retired(values: dict[str, Any], layers: list[Layer]) -> None:
    _resolve_only_for(values, layers)
    position = last_to_set("model.layers", layers)
    model = values.get("model")
    if position >= 0 and layers[position].is_older and isinstance(model, dict):
        width = model.get("hidden_size", Architecture.model_fields["hidden_size"].default)
        if "layers" in model and isinstance(width, int):
            model["layers"] = without_idle_options(model["layers"], width)


def _resolve_only_for(values: dict[str, Any], layers: list[Layer]) -> None:
    """Until version 3, a curriculum could list the tasks that it applied to."""
    curriculum = value_at(values, "train.task_curriculum")
    if not (isinstance(curriculum, dict) and "only_for" in curriculum):
        return
    if layers[last_to_set("train.task_curriculum.only_for", layers)].is_older:
        tasks = curriculum.pop("only_for")
        if tasks and value_at(values, "data.task") not in tasks:
            values["train"]["task_curriculum"] = None


def check_sampling(values: dict[str, Any], layers: list[Layer]) -> None:
    """The earlier ways of holding text out are only for the runs that began with them."""
    if value_at(values, "data.sampling") in (1, 2):
        layer = layers[last_to_set("data.sampling", layers)]
        if not (layer.of_a_run or layer.is_older):
            raise UserError(
                "data.sampling 1 and 2 let held-out text into training, and are only for runs that "
                "began with them. Leave it out: such a run keeps its own."
            )
