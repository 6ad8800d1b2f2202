"""Single needle in a haystack (S-NIAH), after RULER (arXiv:2404.06654)."""

from functools import partial
from itertools import product

from lengthwise.evaluate.evaluator import Evaluator, Request, Work
from lengthwise.evaluate.haystack import Haystack, Prompt, haystacks
from lengthwise.progress import track
from lengthwise.runs import intervals
from lengthwise.runs.legend import Metric
from lengthwise.runs.results import Condition, Score

# By lm-eval's name: the kind of value. The first, the pass-key, hides it in filler and not in text.
TASKS = {"niah_single_1": "number", "niah_single_2": "number", "niah_single_3": "UUID"}
PASS_KEY = "niah_single_1"
LENGTHS = [1024, 2048, 4096, 8192]
EXAMPLES = 20  # at each length and depth
SLACK = 8  # tokens that an answer may spend before the value


class Needles(Evaluator):
    suites = {"niah": list(TASKS)}
    metrics = {
        "accuracy": Metric(
            label="Accuracy",
            better="higher",
            scale="share",
            detail="depth",
            explanation="The share of answers that hold the hidden value.",
        )
    }

    def tasks(self, request: Request) -> list[str]:
        return [] if request.tokenizer is None else list(TASKS)

    def plan(self, task: str, request: Request) -> list[Work]:
        lengths, work = request.lengths or LENGTHS, []
        arguments = task, lengths, request.options.depths, request.limit
        for condition, haystack in haystacks(request, task, max(lengths), filler=task == PASS_KEY):
            check(haystack, *arguments)
            work.append(Work(condition, partial(score, haystack, *arguments)))
        return work


def check(
    haystack: Haystack, task: str, lengths: list[int], depths: list[float], limit: int | None
) -> None:
    for depth, index in product(depths, range(limit or EXAMPLES)):
        prompt = haystack.prompt(TASKS[task], min(lengths), depth, index)
        haystack.reader.check_length(max(lengths) + len(prompt.answer) + SLACK)


def score(
    haystack: Haystack, task: str, lengths: list[int], depths: list[float], limit: int | None
) -> list[Score]:
    """The accuracy at each length and depth, and at each length over all depths."""
    count, scores = limit or EXAMPLES, []

    def add(length: int, hits: int, trials: int, condition: Condition) -> None:
        figures = intervals.proportion(hits, trials)._asdict()
        scores.append(
            Score(
                task=task,
                metric="accuracy",
                length=length,
                condition=condition,
                n=trials,
                **figures,
            )
        )

    with track(task, sum(lengths) * len(depths) * count) as advance:
        for length in lengths:
            hits = dict.fromkeys(depths, 0)
            for depth, index in product(depths, range(count)):
                hits[depth] += _recalls(
                    haystack, haystack.prompt(TASKS[task], length, depth, index)
                )
                advance(length, f"length {length:,}")
            add(length, sum(hits.values()), count * len(depths), {})
            for depth in depths:
                add(length, hits[depth], count, {"depth": depth})
    return scores


def _recalls(haystack: Haystack, prompt: Prompt) -> bool:
    answer = haystack.reader.answer(prompt.tokens, len(prompt.answer) + SLACK, [prompt.value])
    return prompt.value in answer.lower()
