"""Runs the members of a study side by side, on a few processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import IO, cast

from lengthwise.progress import note, track
from lengthwise.runs import metrics
from lengthwise.runs.folder import RunFolder

SECONDS_BETWEEN_POLLS = 0.2
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


class _Worker:
    """The study's end of `jobs.worker`."""

    def __init__(self, threads: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "lengthwise.jobs.worker"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **dict.fromkeys(THREAD_LIMITS, str(threads))},
        )
        self._orders, self._answers = (
            cast(IO[bytes], pipe) for pipe in (self.process.stdin, self.process.stdout)
        )
        os.set_blocking(self._answers.fileno(), False)

    def start(self, folder: RunFolder) -> None:
        with suppress(BrokenPipeError):  # `status` tells of its death.
            self._orders.write(f"{json.dumps(str(folder.path))}\n".encode())

    def status(self) -> int | None:
        """None while the run goes on, and 0 once it is done."""
        return 0 if self._answers.read(1) else self.process.poll()

    def stop(self) -> None:
        self._orders.close()

    def wait(self) -> None:
        self.process.wait()
        self._answers.close()


def run_all(steps: dict[RunFolder, int], workers: int, threads: int) -> dict[RunFolder, str]:
    """Train each folder's recipe, of so many steps. Returns why each run that failed did."""
    waiting = sorted(steps, key=lambda folder: -steps[folder])  # The longest starts first.
    started: list[_Worker] = []
    running: dict[RunFolder, _Worker] = {}
    done = {folder: metrics.last_step(folder.metrics) for folder in steps}
    failures = {}
    with ExitStack() as stack:
        advance = stack.enter_context(track("Study", sum(steps.values()), sum(done.values())))
        stack.callback(_stop, started)
        while waiting or running:
            while waiting and len(running) < workers:
                idle = [w for w in started if w not in running.values() and w.status() is None]
                if not idle:
                    started += (idle := [_Worker(threads)])
                running[folder := waiting.pop(0)] = idle[0]
                idle[0].start(folder)
            time.sleep(SECONDS_BETWEEN_POLLS)
            for folder, worker in list(running.items()):
                step = metrics.last_step(folder.metrics)
                if (status := worker.status()) is not None:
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


def _cause(folder: RunFolder, status: int) -> str:
    log = folder.log.read_text("utf-8", "replace") if folder.log.is_file() else ""
    lines = log.strip().splitlines()
    return lines[-1] if lines and status > 0 else f"It ended with status {status}."


def _stop(workers: list[_Worker]) -> None:
    """Each saves a checkpoint before it goes."""
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.wait()
