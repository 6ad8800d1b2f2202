"""The tasks of lm-eval that `eval` runs, their suites and their averages."""

import math
from collections import defaultdict

from lengthwise.runs.results import Score

# The CCQ paper does not say which metric each of its seven tasks gives. This is our reading.
SEVEN_TASKS = {
    "piqa": "acc",
    "hellaswag": "acc_norm",
    "winogrande": "acc",
    "arc_easy": "acc",
    "arc_challenge": "acc_norm",
    "social_iqa": "acc",
    "boolq": "acc",
}
_LONGBENCH = {
    "qa_f1_score": "narrativeqa qasper multifieldqa_en hotpotqa 2wikimqa musique triviaqa",
    "rouge_score": "gov_report qmsum multi_news samsum",
    "classification_score": "trec",
    "code_sim_score": "lcc repobench-p",
}
LONGBENCH = {
    f"longbench_{n}": metric for metric, names in _LONGBENCH.items() for n in names.split()
}

SUITES = {
    "language": ["wikitext", "lambada_openai"],
    "reasoning": [*SEVEN_TASKS, "openbookqa"],
    "longbench": list(LONGBENCH),
}
TASKS = [task for tasks in SUITES.values() for task in tasks]
AVERAGED = {"reasoning": SEVEN_TASKS, "longbench": LONGBENCH}


def averages(scores: list[Score]) -> list[Score]:
    """The plain mean of each suite whose tasks are all among these scores, under one condition."""
    groups: dict[tuple[object, ...], list[Score]] = defaultdict(list)
    for score in scores:
        for suite, metrics in AVERAGED.items():
            if metrics.get(score.task) == score.metric:
                groups[suite, score.arm, score.seed, score.identity[-1]].append(score)
    return [
        _mean(str(suite), parts)
        for (suite, *_), parts in groups.items()
        if len(parts) == len(AVERAGED[str(suite)])
    ]


def _mean(suite: str, parts: list[Score]) -> Score:
    """The tasks are independent samples, so their margins add in squares."""
    value = sum(part.value for part in parts) / len(parts)
    bounds = {}
    for side, sign in (("low", -1), ("high", 1)):
        ends = [getattr(part, side) for part in parts]
        if None not in ends:
            margins = (end - part.value for end, part in zip(ends, parts, strict=True))
            bounds[side] = value + sign * math.hypot(*margins) / len(parts)
    count = sum(part.n for part in parts)
    return parts[0].model_copy(
        update={"task": suite, "metric": "average", "value": value, "n": count}
        | {"low": None, "high": None, **bounds}
    )
