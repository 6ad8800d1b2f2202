"""What a run is of: its recipe, its data and its first weights. Runs that differ never mix.

That one rule decides what may resume in a folder, and which seeds may join a study's arm.
"""

import re
from pathlib import Path
from typing import Any

from lengthwise.config.overrides import differences
from lengthwise.data.source import Source
from lengthwise.data.text.corpus import TextData
from lengthwise.errors import UserError
from lengthwise.files import file_digest, short_digest
from lengthwise.models.saved import locate
from lengthwise.recipe.loading import load_stored
from lengthwise.recipe.schema import Recipe
from lengthwise.runs.folder import RunFolder
from lengthwise.train import checkpoints

# These change no weight, or are paths to what `origin` knows by its content.
ADJUSTABLE = re.compile(
    r"version|name|swept|imports|eval|model\.init_from"
    r"|data\.(mix\.[^.]+\.)?(paths|validation|folder|tokenizer|column|encoding)"
    r"|train\.(micro_batch_size|precision|device|backend|gradient_checkpointing|parallel|trackers)"
    r"|train\.(log|validate|checkpoint)_every|train\.keep_at"
)

Origin = dict[str, str | None]

_WHAT_DIFFERS = {
    "data": "on other text or with another tokenizer. Pass the same `data`",
    "start": "from other weights. Name the same model.init_from",
}


def check_recipe(folder: RunFolder, recipe: Recipe, any_seed: bool = False) -> Recipe:
    """Refuse a folder unless it is free or holds this run. Returns the recipe to go on with."""
    if not folder.recipe.is_file():
        for path in (
            folder.model,
            folder.checkpoints,
            folder.kept,
            folder.metrics,
            folder.results,
            folder.report,
        ):
            if path.exists():
                raise UserError(
                    f"{path} is not part of a run, and would be lost. Choose another `out`."
                )
        return recipe
    stored = load_stored(folder)
    ends = stored.train.extend_to
    if ends and any(end < ends[-1] and end not in ends for end in recipe.train.extend_to):
        raise UserError(f"train.extend_to: {folder.path} already extends to {ends[-1]:,}.")
    recipe = _extended_as(stored, _sampled_as(stored, recipe))
    changed = differences(
        _fixed(_extended_as(recipe, stored).resolved()), _fixed(recipe.resolved())
    )
    if changed := [line for line in changed if not (any_seed and line.startswith("seed:"))]:
        raise UserError(
            f"{folder.path} holds a run of another recipe ({'; '.join(changed[:3])}). Choose "
            "another `out`. To resume that run, even if its preset has changed since, train "
            f"{folder.recipe} into its folder. To train it further, set train.extend_to."
        )
    return recipe


def origin(recipe: Recipe, source: Source) -> Origin:
    start: object = recipe.model.init_from and locate(recipe.model.init_from)
    if isinstance(start, str) and Path(start).is_dir():
        files = (file for kind in ("*.safetensors", "*.bin") for file in Path(start).glob(kind))
        start = sorted(map(file_digest, files))
    settings = {**_fixed(recipe.resolved()), "seed": None, "arm": None}
    return {
        "recipe": short_digest(settings),
        "data": source.fingerprint,
        "start": short_digest(start) if start else None,
    }


def check_origin(folder: RunFolder, wanted: Origin) -> None:
    """Refuse a folder whose run began on other data or from other weights."""
    if not folder.recipe.is_file():
        return
    known = folder.read_info().get("origin") or checkpoints.origin(folder.checkpoints)
    if not known and folder.model.exists():
        raise UserError(
            f"{folder.path} holds a finished run, and no record of what it trained on. Choose "
            "another `out`."
        )
    if not (folder.model.exists() or any(folder.checkpoints.glob("step-*"))):
        return  # It has nothing to lose.
    for part, difference in _WHAT_DIFFERS.items():
        if known.get(part, wanted[part]) != wanted[part]:
            raise UserError(
                f"The run in {folder.path} began {difference}, or choose another `out`."
            )


def _sampled_as(stored: Recipe, recipe: Recipe) -> Recipe:
    """A run that was started keeps its split of the text, unless the recipe names one."""
    old, new = stored.data, recipe.data
    if (
        isinstance(old, TextData)
        and isinstance(new, TextData)
        and "sampling" not in new.model_fields_set
    ):
        return recipe.model_copy(update={"data": new.model_copy(update={"sampling": old.sampling})})
    return recipe


def _extended_as(other: Recipe, recipe: Recipe) -> Recipe:
    """With the other's extensions, and then any that reach beyond them."""
    ends = other.train.extend_to
    further = [end for end in recipe.train.extend_to if end > max(ends, default=0)]
    train = recipe.train.model_copy(update={"extend_to": [*ends, *further]})
    return recipe.model_copy(update={"train": train})


def _fixed(values: dict[str, Any], above: str = "") -> dict[str, Any]:
    """A recipe's settings without the adjustable ones."""
    return {
        key: _fixed(value, f"{above}{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if not ADJUSTABLE.fullmatch(f"{above}{key}")
    }
