"""``lengthwise bench``."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch

from lengthwise import hardware
from lengthwise.bench import curvature, gpu, kernels, models, onnx_runtime, scaling, steps, text
from lengthwise.bench.arms import Arm
from lengthwise.bench.arms import compare as compare_arms
from lengthwise.bench.problems import SHAPES
from lengthwise.bench.timing import using_threads
from lengthwise.data.task import Task
from lengthwise.errors import UserError, suggest
from lengthwise.files import PathLike, write_text
from lengthwise.jobs.machine import info
from lengthwise.models import LengthwiseConfig, LengthwiseForCausalLM
from lengthwise.models.config import Architecture
from lengthwise.progress import note, track
from lengthwise.recipe.loading import Overrides, load, members
from lengthwise.recipe.schema import Recipe
from lengthwise.report.speed import speed_chart
from lengthwise.runs.comparisons import Comparison

Suite = Callable[[int], Iterator[Comparison]]
QUICK_SUITES = ("ops", "step", "lm-tiny")


def bench(
    *,
    suites: Iterable[str] = (),
    shapes: Iterable[str] = (),
    recipe: PathLike | None = None,
    arms: str | Iterable[str] = (),
    rounds: int = 7,
    threads: int | Iterable[int] | None = None,
    out: PathLike | None = None,
) -> list[Comparison]:
    """Measure speed and memory beside their rivals, after checking that results agree.

    Args:
        suites: Those of docs/performance.md, or "all" for all but "gpu". Defaults to "ops",
            "step" and "lm-tiny".
        shapes: Limits "ops" to some of "small", "qwen" and "paper", and makes it the default suite.
        recipe: Compares the speed and state size of its arms, on the CPU, instead of the default
            suites. `arms` picks some, as in `study`.
        threads: One or several counts. Defaults to torch's.
        out: A folder whose bench.jsonl gains each comparison as it ends, with a chart in bench.svg.
    """
    shapes = _known("shape", shapes, SHAPES)
    table = _suites(shapes or list(SHAPES))
    named = _known("suite", suites, [*table, "all"]) or ["ops"] * bool(shapes)
    patterns = [arms] if isinstance(arms, str) else list(arms)
    if recipe is not None:
        runs_of_arms = members(recipe, patterns, Overrides(seed=0))
        table["arms"] = lambda rounds: compare_arms(list(map(_arm, runs_of_arms)), rounds)
        named.append("arms")
    elif patterns:
        raise UserError("--arm picks arms of a recipe. Name it with --recipe.")
    named = named or list(QUICK_SUITES)
    chosen = [name for name in table if name in named or ("all" in named and name != "gpu")]
    counts = list(dict.fromkeys([threads] if isinstance(threads, int) else threads or ()))
    if min([rounds, *counts]) < 1:
        raise UserError("--rounds and --threads must be at least 1.")
    build = info()["instruction set"].split()[0]
    machines = dict.fromkeys(chosen, f"{hardware.device_name(torch.device('cpu'))}, {build}")
    if "gpu" in chosen:
        machines["gpu"] = hardware.device_name(gpu.device())
    file = None if out is None else Path(out) / "bench.jsonl"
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


def _suites(shapes: list[str]) -> dict[str, Suite]:
    """In the order that they run. Whole models come last, as they change the allocator."""
    return {
        "ops": partial(kernels.main_shapes, shapes),
        "sizes": kernels.other_sizes,
        "step": steps.compare,
        "threads": scaling.threads,
        "length": scaling.length,
        "text": text.compare,
        "lm-tiny": partial(models.tiny, _build),
        "speed-up": models.sped_up,
        "ccq": partial(curvature.paper_models, _build),
        "ccq-length": partial(curvature.paper_figures, _build),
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
    def tokens(length: int) -> int:
        if isinstance(recipe.data, Task):
            return recipe.data.batch(0, 0, 1, length).inputs.shape[1]
        return length

    trained, longest = recipe.training_length, max(recipe.eval_lengths, default=1)
    rows = recipe.train.micro_batch_size or recipe.train.batch_size
    return Arm(recipe.label, _model(recipe), rows, tokens(trained), tokens(max(trained, longest)))


def _model(recipe: Recipe) -> LengthwiseForCausalLM:
    if recipe.model.init_from:
        raise UserError(f"{recipe.label} starts from a saved model. bench builds only new ones.")
    shape = recipe.model.model_dump(include=set(Architecture.model_fields))
    return LengthwiseForCausalLM(LengthwiseConfig(vocab_size=recipe.data.vocab_size, **shape))
