"""``lengthwise train``."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from lengthwise import hardware
from lengthwise.data import TextData
from lengthwise.data.task import Task
from lengthwise.data.text import Corpus, prepare
from lengthwise.data.tokenizer import load_tokenizer
from lengthwise.errors import UserError
from lengthwise.evaluate import accuracy, perplexity
from lengthwise.files import PathLike, new_folder, write_text
from lengthwise.jobs import scoring
from lengthwise.jobs.reporting import report
from lengthwise.models import LengthwiseConfig, LengthwiseForCausalLM
from lengthwise.models.config import Architecture
from lengthwise.models.loading import load_model, locate
from lengthwise.progress import note
from lengthwise.recipe.loading import Overrides, load
from lengthwise.recipe.schema import Recipe
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.settings import differences
from lengthwise.train import memory, ranks
from lengthwise.train.loop import Trainer

# These may change when a run resumes. The text is checked by its content instead of its paths.
ADJUSTABLE = (
    *("name", "eval.", "data.paths", "data.column", "data.encoding", "train.micro_batch_size"),
    *("train.precision", "train.device", "train.backend", "train.gradient_checkpointing"),
    *("train.log_every", "train.validate_every", "train.checkpoint_every", "train.parallel"),
    "train.trackers",
)


def train(
    recipe: PathLike,
    *,
    data: PathLike | Iterable[PathLike] | None = None,
    out: PathLike | None = None,
    steps: int | None = None,
    seed: int | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Path:
    """Train a model, score it by length, and write its report. Calling it again resumes.

    Under torchrun every rank calls it. The first scores the model after the others have returned.

    Args:
        recipe: A preset's name or a YAML file, with ``:ARM`` for one arm of a study.
        data: Text files or folders of them.
        out: The run folder. Defaults to ``runs/<name>``.
        steps: Shortens or lengthens the run, scaling its phases and schedule.
        changes: Settings by dotted key, such as ``{"train.optimizer.lr": 1e-3}``.

    Returns:
        The run folder.
    """
    resolved = load(recipe, Overrides(data, steps, seed, changes or {}))
    name = "-".join(filter(None, [resolved.name, resolved.arm]))
    folder = RunFolder(Path("runs", name) if out is None else out)
    with folder.locked() if ranks.is_main() else nullcontext():
        check_folder(folder, resolved)
        _run(resolved, folder)
    return folder.path


def check_folder(folder: RunFolder, recipe: Recipe) -> None:
    """Refuse a folder unless it is free or holds this same run."""
    if folder.recipe.is_file():
        changed = differences(load(folder.recipe).resolved(), recipe.resolved())
        if changed := [line for line in changed if not line.startswith(ADJUSTABLE)]:
            raise UserError(
                f"{folder.path} holds a run of another recipe ({'; '.join(changed[:3])}). "
                "Choose another --out, or repeat the first command to resume."
            )
        return
    for path in (folder.model, folder.checkpoints, folder.metrics, folder.results, folder.report):
        if path.exists():
            raise UserError(
                f"{path} is not part of a run, and would be lost. Choose another --out."
            )


def _run(recipe: Recipe, folder: RunFolder) -> None:
    model, data = _prepare(recipe)
    for changes in recipe.eval.conditions:
        with changes.applied(model):  # One that the model cannot take fails before training.
            pass
    source = data.training if isinstance(data, Corpus) else data
    trainer = Trainer(model, source, recipe.train, recipe.seed)
    machine = scoring.describe(model, trainer.dtype, recipe.train.backend)

    def validate(length: int, step: int) -> dict[str, float]:
        with hardware.autocast(trainer.device, trainer.dtype):
            if isinstance(data, Corpus):
                return perplexity.validate(model, data.validation, length)
            return accuracy.validate(model, data, length, recipe.seed, step)

    trainer.restore(folder)
    if ranks.is_main():
        write_text(folder.recipe, recipe.to_yaml())
    if ranks.is_main() and not trainer.plan.finished:
        labels = {
            "arm": recipe.label,
            "seed": recipe.seed,
            "task": recipe.data.task,
            "unit": recipe.data.unit,
        }
        folder.update_info(**labels, **machine, ranks=ranks.count(), finished=False)
        note(
            f"{recipe.label}: {machine['parameters']:,} parameters, {recipe.train.steps:,} steps, "
            f"{machine['dtype']} on {machine['device_name']}, {machine['backend']} backend"
            + (
                f", {ranks.count()} ranks with {recipe.train.parallel}."
                if ranks.count() > 1
                else "."
            )
        )
    trainer.run(folder, validate)
    if (trained := trainer.result()) is None:
        return
    _save(trained, data.tokenizer if isinstance(data, Corpus) else None, folder)

    position = trainer.plan.position
    folder.update_info(steps=position.step, seconds=round(position.seconds, 1))
    results.add(folder.results, scoring.score_run(trained, recipe, data))
    folder.update_info(finished=True)
    report(folder.path)


def _prepare(recipe: Recipe) -> tuple[LengthwiseForCausalLM, Corpus | Task]:
    settings, data = recipe.model, recipe.data
    start = settings.init_from and locate(settings.init_from)
    prepared: Corpus | Task
    tokens: dict[str, Any]
    if isinstance(data, TextData):
        prepared = prepare(data, load_tokenizer(start) if start and not data.tokenizer else None)
        encoder = prepared.encoder
        vocabulary, first, last = encoder.vocab_size, encoder.start, encoder.end
        tokens = {"bos_token_id": first, "eos_token_id": last, "pad_token_id": last}
    else:
        prepared, vocabulary, tokens = data, data.vocab_size, {}

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        if start:
            note(f"Starting from {start}: the layers are its own, not the recipe's.")
            model = load_model(start)
            memory.check_fits(model.config, recipe.train)
            scoring.check_vocabulary(model, vocabulary)
        else:
            shape = settings.model_dump(include=set(Architecture.model_fields))
            config = LengthwiseConfig(vocab_size=vocabulary, **shape, **tokens)
            memory.check_fits(config, recipe.train)
            model = LengthwiseForCausalLM(config)
        if settings.add_ccq is not False:
            model.add_ccq(**({} if settings.add_ccq is True else settings.add_ccq))
    model.config.training_length = max(recipe.training_length, model.config.training_length or 0)
    return model, prepared


def _save(
    model: LengthwiseForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: RunFolder
) -> None:
    logging.disable_progress_bar()
    with new_folder(folder.model) as draft:
        model.save_pretrained(draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
