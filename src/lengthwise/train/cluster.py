"""An executor whose calls are a cluster's jobs, built on submitit."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lengthwise.errors import UserError, first_line
from lengthwise.recipe.schema import Cluster

MOST_TIMEOUTS = 1000  # A run resumes each time, so it may take many times its time limit.
SECONDS_BETWEEN_POLLS = 1


class ClusterJobs(Executor):
    """At most `workers` jobs are queued or running. Leaving the executor cancels them."""

    def __init__(self, settings: Cluster, folder: Path, workers: int) -> None:
        try:
            import submitit
        except ImportError:
            raise UserError(
                "study.cluster needs an extra: pip install 'lengthwise[cluster]'."
            ) from None
        if settings.engine == "slurm" and not shutil.which("sbatch"):
            raise UserError("study.cluster: there is no sbatch here. Start it on a login node.")
        self._engine = submitit.AutoExecutor(
            folder,
            cluster=settings.engine,
            slurm_max_num_timeout=MOST_TIMEOUTS,
            local_max_num_timeout=MOST_TIMEOUTS,
        )
        try:
            self._engine.update_parameters(
                name="lengthwise",
                timeout_min=settings.minutes,
                cpus_per_task=settings.cores,
                gpus_per_node=settings.gpus or None,
                **{f"slurm_{key}": value for key, value in settings.slurm.items()},
            )
        except (NameError, ValueError) as error:
            with suppress(OSError):
                folder.rmdir()  # if submitit has only just made it
            raise UserError(f"study.cluster.slurm: {first_line(error)}") from None
        self._cores, self._waiters = settings.cores, ThreadPoolExecutor(workers)
        self._submitting, self._left = threading.Lock(), threading.Event()

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        return self._waiters.submit(self._call, _Repeatable(function, self._cores), args, named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._left.set()
        self._waiters.shutdown(cancel_futures=True)

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], named: Any) -> Any:
        with self._submitting:
            job = self._engine.submit(function, *args, **named)
        while not job.done():
            if self._left.wait(SECONDS_BETWEEN_POLLS):
                job.cancel(check=False)
                raise CancelledError
        return job.result()


class _Repeatable:
    """submitit queues a job again after pre-emption or its time limit, if `checkpoint` says how."""

    def __init__(self, function: Callable[..., Any], cores: int) -> None:
        self.function, self.cores = function, cores

    def __call__(self, *args: Any, **named: Any) -> Any:
        torch.set_num_threads(self.cores)  # Not every cluster hides a node's other cores.
        return self.function(*args, **named)

    def checkpoint(self, *args: Any, **named: Any) -> object:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *args, **named)
