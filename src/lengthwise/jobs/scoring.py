"""What the jobs share when they open, describe and score a model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from lengthwise import hardware
from lengthwise.data.recall import RecallTask
from lengthwise.data.task import Task
from lengthwise.data.text import Corpus
from lengthwise.errors import UserError
from lengthwise.evaluate import accuracy, geometry, perplexity, probes
from lengthwise.evaluate.reader import Reader
from lengthwise.evaluate.settings import Options
from lengthwise.hardware import Precision
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.models.loading import load_causal_lm
from lengthwise.ops import backends
from lengthwise.ops.native import builds
from lengthwise.progress import note
from lengthwise.recipe.schema import Recipe
from lengthwise.runs.results import Condition, Score


def scoring_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    on_cpu = precision == "auto" and device.type == "cpu"
    return hardware.compute_dtype("fp32" if on_cpu else precision, device)


def open_model(source: str, options: Options) -> tuple[Any, torch.dtype]:
    """A saved model on its device and backend, and the dtype to run it in."""
    device = hardware.pick_device(options.device)
    model = load_causal_lm(source).to(device, torch.float32)
    if isinstance(model, LengthwiseForCausalLM):
        model.set_backend(options.backend)
    elif options.backend is not None:
        raise UserError("backend can be set only on a Lengthwise model.")
    return model, scoring_dtype(options.precision, device)


def describe(model: Any, dtype: torch.dtype, backend: str | None) -> dict[str, Any]:
    """The part of run.json that says what ran, and where."""
    try:
        ours = isinstance(model, LengthwiseForCausalLM)
        backend = backends.resolve(backend, model.device, dtype) if ours else None
        instruction_set = builds.instruction_set() if backend == "native" else None
    except (ValueError, RuntimeError) as error:
        raise UserError(str(error)) from None
    return {
        "parameters": model.num_parameters(),
        "training_length": model.config.training_length if ours else None,
        "device": str(model.device),
        "device_name": hardware.device_name(model.device),
        "threads": torch.get_num_threads(),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": backend,
        "instruction_set": instruction_set,
        "versions": hardware.versions(),
    }


def check_vocabulary(model: Any, needed: int) -> None:
    if needed > (size := model.config.get_text_config().vocab_size):
        raise UserError(
            f"The data has {needed:,} kinds of token, but the model only "
            f"{size:,}. Use the tokenizer or task that it was trained with."
        )


def label(scores: Iterable[Score], arm: str, seed: int | None, condition: Condition) -> list[Score]:
    return [
        s.model_copy(update={"arm": arm, "seed": seed, "condition": {**condition, **s.condition}})
        for s in scores
    ]


def generated(
    model: LengthwiseForCausalLM,
    task: Task,
    training_length: int,
    lengths: list[int],
    limit: int | None,
) -> dict[str, Callable[[], list[Score]]]:
    """The ways to score a model of a generated task, by name: its accuracy, and its probe."""
    jobs = {task.task: partial(accuracy.score, model, task, lengths, limit)}
    if probes.applies(task):
        jobs["probes"] = partial(probes.score, model, task, lengths, training_length, limit)
    if isinstance(task, RecallTask):
        jobs[geometry.TASK] = partial(geometry.score_recall, Reader(model), task, lengths, limit)
    return dict(jobs)


def score_run(model: LengthwiseForCausalLM, recipe: Recipe, data: Corpus | Task) -> list[Score]:
    """The scores that a recipe's `eval` section asks for."""
    lengths, limit, scores = recipe.eval_lengths, recipe.eval.limit, []
    dtype = scoring_dtype("fp32" if recipe.train.precision == "fp32" else "auto", model.device)
    for changes in recipe.eval.conditions if lengths else []:
        condition = changes.condition
        with changes.applied(model), hardware.autocast(model.device, dtype):
            if isinstance(data, Corpus):
                condition["corpus"] = "validation"
                try:
                    found = perplexity.score(Reader(model), data.validation, lengths, limit)
                except perplexity.TooShortError as error:
                    found = perplexity.score(Reader(model), data.validation, [error.longest], limit)
                    note(f"The validation text is short: scored at {error.longest} tokens.")
            else:
                jobs = generated(model, data, recipe.training_length, lengths, limit)
                wanted = jobs if recipe.eval.probes else [data.task]
                found = [score for name in wanted for score in jobs[name]()]
        scores += label(found, recipe.label, recipe.seed, condition)
    return scores
