"""One run, from its recipe to its model, its scores and its report."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from lengthwise import hardware
from lengthwise.data.source import Source
from lengthwise.data.text.tokenizer import Encoder, has_tokenizer, load_tokenizer
from lengthwise.evaluate import scoring, subject
from lengthwise.evaluate.evaluator import Request
from lengthwise.evaluate.table import EVALUATORS
from lengthwise.files import write_text
from lengthwise.hardware import Precision
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.models.saved import load_model, locate
from lengthwise.progress import note
from lengthwise.recipe.schema import Recipe
from lengthwise.report import page
from lengthwise.runs.folder import RunFolder
from lengthwise.train import identity, memory, outcomes, ranks, saving
from lengthwise.train.loop import Trainer


def train(recipe: Recipe, folder: RunFolder) -> None:
    """Every rank calls it. The first scores the model after the others have returned."""
    with folder.locked() if ranks.is_main() else nullcontext():
        _run(identity.check_recipe(folder, recipe), folder)


def _run(recipe: Recipe, folder: RunFolder) -> None:
    start = recipe.model.init_from and locate(recipe.model.init_from)
    trained_before = _loaded(start) if start else None
    check_memory(recipe, trained_before)  # before the hours that tokenising can take
    source = recipe.data.prepare(start)
    origin = identity.origin(recipe, source)
    identity.check_origin(folder, origin)
    model = _first_model(recipe, source, trained_before)
    for changes in recipe.eval.conditions:
        with changes.applied(model):  # One that the model cannot take fails before training.
            pass
    planned = _plan_scores(model, recipe, source) if recipe.eval.tasks else None
    trainer = Trainer(model, source, recipe.train, recipe.seed, recipe.data.pairs_lengths)
    machine = subject.describe(model, trainer.dtype, recipe.train.backend)
    evaluator = EVALUATORS.find(recipe.data.evaluator)()

    def validate(data: Source, length: int, step: int) -> dict[str, float]:
        with hardware.autocast(trainer.device, trainer.dtype):
            return evaluator.validate(model, data, length, recipe.seed, step)

    trainer.restore(folder)
    if ranks.is_main():
        write_text(folder.recipe, recipe.to_yaml())
    if ranks.is_main() and not trainer.plan.finished:
        saving.set_aside(folder, recipe)
        _announce(recipe, source, folder, {**machine, "origin": origin})
    tokenizer = source.tokenizer
    if tokenizer is None and start and has_tokenizer(start):
        tokenizer = load_tokenizer(start)

    def keep(whole: LengthwiseForCausalLM, step: int) -> None:
        saving.save(whole, tokenizer, folder.kept_at(step))

    trainer.run(folder, validate, keep)
    if (trained := trainer.result()) is None:
        return
    saving.save(trained, tokenizer, folder.model)

    position = trainer.plan.position
    folder.update_info(steps=position.step, seconds=round(position.seconds, 1))
    if planned is None or trained is not model:
        planned = _plan_scores(trained, recipe, source)
    outcome = outcomes.of(trained, recipe, source)
    folder.update_info(**outcome)
    _score(trained, recipe, planned, folder, outcome["learnt"])
    folder.update_info(finished=True)
    page.update(folder)


def check_memory(recipe: Recipe, start: LengthwiseForCausalLM | None = None) -> None:
    planned = start.config if start else recipe.new_config(recipe.data.planned_vocabulary)
    memory.check_fits(planned, recipe.train)


def _loaded(start: str) -> LengthwiseForCausalLM:
    note(f"Starting from {start}: the layers are its own, not the recipe's.")
    with torch.random.fork_rng(devices=[]):
        return load_model(start)


def _first_model(
    recipe: Recipe, source: Source, model: LengthwiseForCausalLM | None
) -> LengthwiseForCausalLM:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        if model is not None:
            subject.check_vocabulary(model, source.vocab_size)
        else:
            config = recipe.new_config(source.vocab_size, **_marker_ids(source.tokenizer))
            if source.vocab_size > recipe.data.planned_vocabulary:
                memory.check_fits(config, recipe.train)
            model = LengthwiseForCausalLM(config)
        if (ccq := recipe.model.add_ccq) is not False:
            model.add_ccq(**({} if ccq is True else ccq))
    model.config.training_length = max(recipe.training_length, model.config.training_length or 0)
    return model


def _marker_ids(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, int]:
    if tokenizer is None:
        return {}
    encoder = Encoder(tokenizer)
    return {"bos_token_id": encoder.start, "eos_token_id": encoder.end, "pad_token_id": encoder.end}


def _announce(recipe: Recipe, source: Source, folder: RunFolder, machine: dict[str, Any]) -> None:
    labels = {
        "arm": recipe.label,
        "seed": recipe.seed,
        "task": recipe.data.task,
        "unit": recipe.data.unit,
    }
    folder.update_info(**labels, **machine, ranks=ranks.count(), finished=False)
    for line in source.summary:
        note(line)
    shared = f", {ranks.count()} ranks with {recipe.train.parallel}" if ranks.count() > 1 else ""
    note(
        f"{recipe.label}: {machine['parameters']:,} parameters, {recipe.train.last_step:,} steps, "
        f"{machine['dtype']} on {machine['device_name']}, {machine['backend']} backend{shared}."
    )


def _score(
    model: LengthwiseForCausalLM,
    recipe: Recipe,
    planned: scoring.Plan,
    folder: RunFolder,
    learnt: bool | None,
) -> None:
    precision: Precision = "fp32" if recipe.train.precision == "fp32" else "auto"
    dtype = subject.scoring_dtype(precision, model.device)
    weights = subject.digest(model)
    for changes in recipe.eval.conditions:
        with changes.applied(model), hardware.autocast(model.device, dtype):
            labels = scoring.Labels(
                recipe.label, recipe.seed, changes.condition, weights, dtype, learnt
            )
            scoring.score_into(folder, planned, labels)


def _plan_scores(model: LengthwiseForCausalLM, recipe: Recipe, source: Source) -> scoring.Plan:
    """What the recipe's `eval` section asks for."""
    request = Request(
        model,
        source.tokenizer,
        data=recipe.data,
        training_length=recipe.training_length,
        corpora=source.held_out,
        usual_lengths=recipe.eval_lengths,
        limit=recipe.eval.limit,
        held_out=True,
    )
    tasks = [recipe.data.default_score, *(recipe.data.probe_scores if recipe.eval.probes else [])]
    planned = scoring.plan(tasks, request) if recipe.eval_lengths else []
    for further in recipe.eval.tasks:
        lengths = further.lengths and sorted(set(further.lengths))
        own = replace(request, lengths=lengths, limit=further.limit, task_settings=further.data)
        planned += scoring.plan([further.task], own)
    return planned
