"""Runs the members of a study side by side, each in a process of its own."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

from lengthwise.progress import note, track
from lengthwise.runs import metrics
from lengthwise.runs.folder import RunFolder

SECONDS_BETWEEN_POLLS = 0.5


def run_all(steps: dict[RunFolder, int], workers: int, threads: int) -> dict[RunFolder, str]:
    """Train each folder's recipe, of so many steps. Returns why each run that failed did."""
    waiting = sorted(steps, key=lambda folder: steps[folder])  # The longest starts first.
    running: dict[RunFolder, subprocess.Popen[bytes]] = {}
    done = {folder: metrics.last_step(folder.metrics) for folder in steps}
    failures = {}
    with ExitStack() as stack:
        advance = stack.enter_context(track("Study", sum(steps.values()), sum(done.values())))
        stack.callback(_stop, running)
        while waiting or running:
            while waiting and len(running) < workers:
                folder = waiting.pop()
                running[folder] = _start(folder, threads)
            time.sleep(SECONDS_BETWEEN_POLLS)
            for folder, process in list(running.items()):
                step = metrics.last_step(folder.metrics)
                if (status := process.poll()) is not None:
                    del running[folder]
                    step = steps[folder]
                    if status:
                        failures[folder] = _cause(folder, status)
                    note(
                        f"{_name(folder)} {f'failed: {failures[folder]}' if status else 'is done.'}"
                    )
                advance(step - done[folder], ", ".join(map(_name, running)))
                done[folder] = step
    return failures


def _name(folder: RunFolder) -> str:
    return f"{folder.path.parent.name}/{folder.path.name}"


def _start(folder: RunFolder, threads: int) -> subprocess.Popen[bytes]:
    command = ["-m", "lengthwise", "train", str(folder.recipe), "--out", str(folder.path)]
    limits = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads)
    )
    with folder.log.open("wb") as log:
        return subprocess.Popen(
            [sys.executable, *command], stdout=log, stderr=log, env={**os.environ, **limits}
        )


def _cause(folder: RunFolder, status: int) -> str:
    lines = folder.log.read_text("utf-8", "replace").strip().splitlines()
    return lines[-1] if lines and status > 0 else f"It ended with status {status}."


def _stop(running: dict[RunFolder, subprocess.Popen[bytes]]) -> None:
    """Each run saves a checkpoint before it goes."""
    for process in running.values():
        process.terminate()
    for process in running.values():
        process.wait()
