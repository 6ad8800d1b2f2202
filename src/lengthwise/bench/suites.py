"""The suites of `lengthwise bench`, and the loop that runs them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch

from lengthwise import hardware
from lengthwise.bench import ccq_cost, gpu, kernels, models, onnx_runtime, scaling, steps, text
from lengthwise.bench.arms import Arm
from lengthwise.bench.arms import compare as compare_arms
from lengthwise.bench.problems import SHAPES
from lengthwise.bench.timing import using_threads
from lengthwise.errors import UserError, suggest
from lengthwise.files import write_text
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.ops.backends.native import builds
from lengthwise.progress import note, track
from lengthwise.recipe.loading import Overrides, load
from lengthwise.recipe.schema import Recipe
from lengthwise.report.speed import speed_chart
from lengthwise.runs.comparisons import Comparison

Suite = Callable[[int], Iterator[Comparison]]
QUICK_SUITES = ("ops", "step", "lm-tiny")


def measure(
    suites: Iterable[str],
    shapes: Iterable[str],
    recipes: list[Recipe],
    rounds: int,
    counts: list[int],
    file: Path | None,
) -> list[Comparison]:
    """Run the suites, and compare the recipes' models, on each count of threads."""
    shapes = _known("shape", shapes, SHAPES)
    table = _suites(shapes or list(SHAPES))
    named = _known("suite", suites, [*table, "all"]) or (["ops"] if shapes else [])
    if recipes:
        table["arms"] = lambda rounds: compare_arms(list(map(_arm, recipes)), rounds)
        named.append("arms")
    named = named or list(QUICK_SUITES)
    chosen = [name for name in table if name in named or ("all" in named and name != "gpu")]
    if min([rounds, *counts]) < 1:
        raise UserError("`rounds` and `threads` must be at least 1.")
    machines = dict.fromkeys(chosen, processor())
    if "gpu" in chosen:
        machines["gpu"] = hardware.device_name(gpu.device())
    if file is not None:
        Comparison.add(file, [])  # A folder that cannot take the results fails now.
    if not onnx_runtime.installed() and {"ops", "sizes", "step"} & set(chosen):
        note("onnxruntime is left out. To include it: pip install onnx onnxruntime")

    found: list[Comparison] = []
    runs = list(product(chosen, counts or [torch.get_num_threads()]))
    with track("Timing", len(runs)) as advance, torch.random.fork_rng(devices=[]):
        for suite, count in runs:
            with using_threads(count):
                for comparison in table[suite](rounds):
                    found.append(comparison.model_copy(update={"machine": machines[suite]}))
                    if file is not None:
                        Comparison.add(file, found[-1:])
                    advance(0, f"{comparison.work}, {comparison.shape}")
            advance(1, "")
    if file is not None and (svg := speed_chart(Comparison.read(file))):
        write_text(file.with_suffix(".svg"), svg)
    return found


def processor() -> str:
    """How a results file names this CPU and the kernels' build."""
    return f"{hardware.device_name(torch.device('cpu'))}, {_instruction_set()}"


def _instruction_set() -> str:
    try:
        return builds.instruction_set() if builds.SUPPORTED else "no kernels"
    except ValueError as error:
        raise UserError(str(error)) from None


def _suites(shapes: list[str]) -> dict[str, Suite]:
    """In the order that they run. Whole models come last, as they change the allocator."""
    return {
        "ops": partial(kernels.main_shapes, shapes),
        "sizes": kernels.other_sizes,
        "kda": partial(kernels.kda, shapes),
        "ccq-steps": partial(kernels.ccq_steps, shapes),
        "step": steps.compare,
        "threads": scaling.threads,
        "length": scaling.length,
        "text": text.compare,
        "reading": partial(scaling.reading, _build),
        "lm-tiny": partial(models.tiny, _build),
        "speed-up": models.sped_up,
        "ccq": partial(ccq_cost.paper_models, _build),
        "ccq-length": partial(ccq_cost.paper_figures, _build),
        "gpu": partial(gpu.compare, _build),
    }


def _known(kind: str, given: Iterable[str], names: Iterable[str]) -> list[str]:
    chosen = [given] if isinstance(given, str) else list(dict.fromkeys(given))
    for name in chosen:
        if name not in names:
            raise UserError(f"There is no {kind} {name!r}. {suggest(name, names)}")
    return chosen


def _build(preset: str, layers: int | None = None) -> LengthwiseForCausalLM:
    """A text preset's model, with random weights."""
    changes = {} if layers is None else {"model.layers.0.repeat": layers}
    return _model(load(preset, Overrides(changes=changes)))


def _arm(recipe: Recipe) -> Arm:
    tokens = recipe.data.row_tokens
    trained, longest = recipe.training_length, max(recipe.eval_lengths, default=1)
    rows = recipe.train.micro_batch_size or recipe.train.batch_size
    return Arm(recipe.label, _model(recipe), rows, tokens(trained), tokens(max(trained, longest)))


def _model(recipe: Recipe) -> LengthwiseForCausalLM:
    if recipe.model.init_from:
        raise UserError(f"{recipe.label} starts from a saved model. bench builds only new ones.")
    return LengthwiseForCausalLM(recipe.new_config(recipe.data.planned_vocabulary))
