"""Sample output: what the commands print for stored results."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout

from lengthwise.cli.tables import print_scores
from lengthwise.report.sentences import sentences
from scripts.manual.pages import block
from scripts.manual.stored import RESULTS, scores


def printed(command: Callable[[], None]) -> Iterator[str]:
    with redirect_stdout(io.StringIO()) as output:
        command()
    yield "```text"
    yield from (line.rstrip() for line in output.getvalue().splitlines() if line.strip())
    yield "```"


@block
def demo_output() -> Iterator[str]:
    return printed(lambda: print(sentences([RESULTS / "demo"])[0].replace(". ", ".\n")))


@block
def training_output() -> Iterator[str]:
    final = [
        score
        for score in scores("lm-far-ruler")
        if score.condition.get("corpus") == "validation"
        and score.metric in ("bits_per_byte", "context_gain", "accuracy")
    ]
    return printed(lambda: print_scores(final))
