"""Times rivals in turn. A machine's speed drifts, so only neighbouring runs are compared."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Comparison:
    """Median milliseconds, and the median, lowest and highest of the rounds' ratios."""

    work: str
    shape: str
    peer: str
    threads: int
    ours_ms: float
    peer_ms: float
    speedup: float
    low: float
    high: float


def interleave(
    ours: Callable[[], object], peer: Callable[[], object], rounds: int
) -> tuple[float, float, float, float, float]:
    """The figures of a `Comparison`. Both functions must have been run before, to warm up."""
    times: dict[Callable[[], object], list[float]] = {ours: [], peer: []}
    for turn in range(rounds):
        for function in (peer, ours) if turn % 2 else (ours, peer):
            started = time.perf_counter()
            function()
            times[function].append(1000 * (time.perf_counter() - started))
    ratios = [theirs / own for own, theirs in zip(times[ours], times[peer], strict=True)]
    return median(times[ours]), median(times[peer]), median(ratios), min(ratios), max(ratios)
