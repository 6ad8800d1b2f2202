"""Looks inside a model that was trained on key-value pairs: where is the sum, and the recall?"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.data.batches import generator
from lengthwise.data.tasks.pairs import PairsTask
from lengthwise.evaluate.answers import answer, batches
from lengthwise.evaluate.evaluator import Evaluator, Request, Work, share
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.nn import Attention
from lengthwise.progress import track
from lengthwise.runs import intervals
from lengthwise.runs.intervals import Estimate
from lengthwise.runs.legend import Metric
from lengthwise.runs.results import Condition, Score

EXAMPLES = 256
FITTING_PAIRS = 6000
FITTING_ROUNDS = 60
RIDGE = 1e-4

ByLayer = dict[int, Tensor]  # Blocks are numbered from 1.


class ReadOuts(Evaluator):
    metrics = {
        "running_sum_accuracy": share(
            "Running sum accuracy",
            "A linear read-out of the sum so far, fitted at the training length.",
        ),
        "attention_weight": share(
            "Attention weight", "The weight that the best head gives to the right value."
        ),
        "attention_margin": Metric(
            label="Attention margin",
            better="higher",
            explanation="That head's score for the right value, less its best for another token.",
        ),
    }

    def tasks(self, request: Request) -> list[str]:
        return ["probes"] if isinstance(request.data, PairsTask) else []

    def reads(self, task: str, request: Request) -> set[str]:
        return {"lengths", *request.task_keys}

    def plan(self, task: str, request: Request) -> list[Work]:
        assert isinstance(request.data, PairsTask)
        assert request.training_length is not None
        lengths = request.task_lengths()
        request.check_probe(lengths)
        arguments = request.model, request.data, lengths, request.training_length, request.limit
        return [Work({}, partial(score, *arguments))]


def score(
    model: LengthwiseForCausalLM,
    task: PairsTask,
    lengths: list[int],
    training_length: int,
    limit: int | None = None,
) -> list[Score]:
    """Each layer's read-out of the sum, and each attention layer's weight on the right value.

    Read-outs are fitted, and heads chosen, at the training length and on other examples.
    """
    count = limit or EXAMPLES
    scores: list[Score] = []
    fitting = _for_fitting(model, task, training_length)
    readouts = {layer: _fit(x, fitting.sums, task.values) for layer, x in fitting.features.items()}
    heads = {layer: int(x.mean(0).argmax()) for layer, x in fitting.weights.items()}

    def add(metric: str, length: int, layer: int, estimate: Estimate) -> None:
        condition: Condition = {"layer": layer}
        fields: dict[str, Any] = {"metric": metric, "length": length, **estimate._asdict()}
        scores.append(Score(task="probes", condition=condition, n=count, **fields))

    with track("Probing", sum(lengths)) as advance:
        for length in lengths:
            seen = _observe(model, task, length, count, False)
            for layer, read in readouts.items():
                hits = int((read(seen.features[layer]) == seen.sums).sum())
                add("running_sum_accuracy", length, layer, intervals.proportion(hits, count))
            for layer, head in heads.items():
                add("attention_weight", length, layer, intervals.mean(seen.weights[layer][:, head]))
                margins = seen.margins[layer][:, head]
                if margins.isfinite().all():  # A value outside a window has no score.
                    add("attention_margin", length, layer, intervals.mean(margins))
            advance(length, "")
    return scores


def decoded_sums(
    model: LengthwiseForCausalLM, task: PairsTask, length: int, training_length: int, layer: int
) -> tuple[Tensor, Tensor]:
    """The true running sums, and a layer's read-out of them. Each is [examples, length]."""
    fitting = _for_fitting(model, task, training_length)
    read = _fit(fitting.features[layer], fitting.sums, task.values)
    seen = _observe(model, task, length, EXAMPLES, True)
    return seen.sums.view(-1, length), read(seen.features[layer]).view(-1, length)


def _for_fitting(model: LengthwiseForCausalLM, task: PairsTask, length: int) -> "_Observations":
    return _observe(model, task, length, math.ceil(FITTING_PAIRS / length), True)


class _Observations:
    def __init__(self, parts: dict[tuple[str, int], list[Tensor]]) -> None:
        joined = {key: torch.cat(tensors).cpu() for key, tensors in parts.items()}
        self.sums = joined.pop(("sums", 0))
        self.features, self.weights, self.margins = (
            {layer: x.float() for (kind, layer), x in joined.items() if kind == name}
            for name in ("features", "weights", "margins")
        )


@torch.no_grad()
def _observe(
    model: LengthwiseForCausalLM, task: PairsTask, length: int, count: int, fitting: bool
) -> _Observations:
    """Features are taken at every value for fitting, and otherwise at the last one."""
    parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    places = slice(2 if fitting else 2 * length, 2 * length + 1, 2)
    for examples in batches(task, generator("probe", 0, length, fitting), length, count):
        sums = task.running_sums(examples.tokens, length)
        parts["sums", 0].append(sums.flatten() if fitting else sums[:, -1])
        outputs, attention = _run(model, answer(model, examples)[:, :-1].clone())
        for layer, x in outputs.items():
            parts["features", layer].append(x[:, places].flatten(0, 1).clone())
        if "recall" not in task.kinds:
            continue
        for layer, logits in attention.items():
            right = task.asked_positions(examples.tokens, length).to(logits.device)
            right = right[:, None, None].expand(-1, logits.shape[1], 1)
            best_other = logits.scatter(2, right, -torch.inf).amax(2)
            parts["weights", layer].append(logits.softmax(2).gather(2, right)[..., 0])
            parts["margins", layer].append(logits.gather(2, right)[..., 0] - best_other)
    return _Observations(parts)


def _run(model: LengthwiseForCausalLM, tokens: Tensor) -> tuple[ByLayer, ByLayer]:
    """Every block's output, and every attention layer's scores for the last token."""
    outputs: ByLayer = {}
    scores: ByLayer = {}
    with ExitStack() as hooks:
        for layer, block in enumerate(model.blocks(), 1):
            if block.absent:
                continue

            def keep_output(block: Any, inputs: Any, output: Any, layer: int = layer) -> None:
                outputs[layer] = output[0]

            def keep_scores(mixer: Any, inputs: Any, layer: int = layer) -> None:
                scores[layer] = mixer.last_scores(inputs[0]).float()

            hooks.enter_context(block.register_forward_hook(keep_output))
            if isinstance(block.attn, Attention) and block.attn.split is None:
                hooks.enter_context(block.attn.register_forward_pre_hook(keep_scores))
        model.model(tokens.to(model.device), use_cache=False)
    return outputs, scores


@torch.enable_grad()
def _fit(features: Tensor, classes: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Logistic regression. Returns the function that predicts a class."""
    mean, std = features.mean(0), features.std(0).clamp(min=1e-6)
    weight = torch.zeros(count, features.shape[1], requires_grad=True)
    bias = torch.zeros(count, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=FITTING_ROUNDS, line_search_fn="strong_wolfe"
    )
    standard = (features - mean) / std

    def loss() -> Tensor:
        solver.zero_grad()
        value = F.cross_entropy(F.linear(standard, weight, bias), classes)
        value = value + RIDGE * weight.square().sum()
        value.backward()
        return value

    with torch.autocast("cpu", enabled=False):
        solver.step(loss)
    return lambda x: F.linear((x - mean) / std, weight, bias).argmax(1)
