"""What a run is of: its recipe, data, first model and imported code. Runs that differ never mix.

That one rule decides what may resume in a folder, and which seeds may join a study's arm.
"""

from contextlib import suppress
from pathlib import Path

from lengthwise.config.overrides import differences, is_within
from lengthwise.data.source import Source
from lengthwise.errors import Argument, UserError
from lengthwise.evaluate import subject
from lengthwise.extensions import code_digests
from lengthwise.files import file_digest, short_digest
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.models.layers import mixer_names
from lengthwise.models.saved import locate
from lengthwise.recipe.loading import load_stored
from lengthwise.recipe.schema import Recipe
from lengthwise.runs.folder import RunFolder, refused
from lengthwise.runs.info import Origin
from lengthwise.train.checkpoint import checkpoints


def check_recipe(folder: RunFolder, recipe: Recipe, any_seed: bool = False) -> Recipe:
    """Refuse a folder unless it is free or contains this run. Returns the recipe to go on with."""
    if not folder.recipe.is_file():
        models = folder.model, folder.checkpoints, folder.kept
        for path in (*models, folder.metrics, folder.results, folder.report):
            if path.exists():
                raise refused(f"{path} is not part of a run, and would be lost.")
        return recipe
    stored = load_stored(folder)
    ends = stored.train.extend_to
    if ends and any(end < ends[-1] and end not in ends for end in recipe.train.extend_to):
        raise UserError(f"train.extend_to: {folder.path} already extends to {ends[-1]:,}.")
    recipe = _extended_as(stored, _sampled_as(stored, recipe))
    ignored = ["seed"] if any_seed else []
    if changed := _changed(_extended_as(recipe, stored), recipe, ignored):
        raise UserError(
            *refused(f"{folder.path} contains a run of another recipe ({changed}).").args,
            f" To resume that run, even if its preset has changed since, train {folder.recipe} "
            "into its folder. To train it further, set train.extend_to.",
        )
    if not any_seed:
        _check_still_ahead(folder, set(recipe.train.keep_at) - set(stored.train.keep_at))
    return recipe


def check_same_sweep(folder: RunFolder, points: list[Recipe]) -> None:
    """An earlier point of an arm must differ from the arm's new ones in swept settings alone."""
    arm = folder.read_info().arm
    points = [point for point in points if point.label == arm]
    if not points:
        return
    stored = load_stored(folder)
    changes = []
    for point in points:
        ignored = ["seed", "train.extend_to", *stored.swept, *point.swept]
        changes.append(_changed(stored, _sampled_as(stored, point), ignored))
    if all(changes):
        raise refused(
            f"{folder.path} contains the arm {stored.label} with other settings ({changes[0]})."
        )


def _changed(old: Recipe, new: Recipe, ignored: list[str]) -> str:
    """The first few differences that would change a weight, in words."""
    found = [
        f"{key}: {before!r} -> {after!r}"
        for key, (before, after) in differences(old.fixed(), new.fixed()).items()
        if not any(is_within(key, outer) or is_within(outer, key) for outer in ignored)
    ]
    return "; ".join(found[:3])


def _check_still_ahead(folder: RunFolder, keep_at: set[int]) -> None:
    reached = checkpoints.newest_step(folder.checkpoints)
    if folder.model.exists():
        reached = max(reached, folder.read_info().steps or 0)
    if past := [step for step in keep_at if step <= reached and not folder.kept_at(step).exists()]:
        raise refused(
            f"train.keep_at: the run in {folder.path} has reached step {reached:,}, and its model "
            f"of step {min(past):,} cannot be kept any more.",
            "Leave it out",
        )


def origin(recipe: Recipe, source: Source, start: LengthwiseForCausalLM | None) -> Origin:
    """`start` is the model of `init_from`, as it was loaded."""
    layers = start.config.layers if start else recipe.model.layers
    added = recipe.model.convert.mixer_names if recipe.model.convert else set()
    names = {"mixer": mixer_names(layers) | added, "task": recipe.data.drawn_from()}
    found: Origin = {"recipe": settings_digest(recipe), "data": source.fingerprint, "start": None}
    if start and (path := recipe.model.locate_start()):
        found["start"] = _files_digest(path)
        found["start_model"] = subject.digest(start)  # with its config, and an adapter's base
    return {**found, **code_digests(names)}


def settings_digest(recipe: Recipe) -> str:
    return short_digest({**recipe.fixed(), "seed": None, "arm": None})


def _files_digest(start: str) -> str:
    """All that runs of format version 2 know of their first model."""
    if not Path(start).is_dir():
        return short_digest(start)
    files = (file for kind in ("*.safetensors", "*.bin") for file in Path(start).glob(kind))
    return short_digest(sorted(map(file_digest, files)))


def check_origin(folder: RunFolder, wanted: Origin) -> None:
    """Refuse a folder whose run began on other data, from another model or with other code."""
    if not folder.recipe.is_file():
        return
    known = folder.read_info().origin or checkpoints.origin(folder.checkpoints)
    if not known and folder.model.exists():
        raise refused(
            f"{folder.path} contains a finished run, and no record of what it trained on."
        )
    if not has_begun(folder):
        return  # It has nothing to lose.
    began = f"The run in {folder.path} began"
    for part in sorted(wanted.keys() - {"recipe"}):
        if known.get(part, wanted[part]) == wanted[part]:
            continue
        if part == "data":
            reason = f"{began} on other text or with another tokenizer."
            raise refused(reason, "Pass the same ", Argument("data"))
        if part in ("start", "start_model"):
            raise refused(f"{began} from another model.", "Name the same model.init_from")
        raise refused(f"{began} with other code for the {part}.", "Put that code back")


def tasks_behind(recipe: Recipe) -> set[str]:
    """Its own, and those of the runs that it descends from, whose older models do not say."""
    tasks = recipe.data.drawn_from()
    seen = set()
    with suppress(UserError):  # An earlier run may be gone, or may need a user's code.
        while (start := recipe.model.init_from) and start not in seen:
            seen.add(start)
            run, _ = RunFolder.of_model(locate(start))
            if run is None:
                break
            recipe = load_stored(run)
            tasks |= recipe.data.drawn_from()
    return tasks


def has_begun(folder: RunFolder) -> bool:
    return folder.model.exists() or checkpoints.newest_step(folder.checkpoints) > 0


def _sampled_as(stored: Recipe, recipe: Recipe) -> Recipe:
    """A run that was started keeps its split of the text, unless the recipe names one."""
    return recipe.model_copy(update={"data": recipe.data.sampled_as(stored.data)})


def _extended_as(other: Recipe, recipe: Recipe) -> Recipe:
    """With the other's extensions, and then any that reach beyond them."""
    ends = other.train.extend_to
    further = [end for end in recipe.train.extend_to if end > max(ends, default=0)]
    train = recipe.train.model_copy(update={"extend_to": [*ends, *further]})
    return recipe.model_copy(update={"train": train})
