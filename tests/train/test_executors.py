"""A study's runs on several GPUs, and as a cluster's jobs."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from lengthwise import UserError, jobs
from lengthwise.recipe.loading import load
from lengthwise.recipe.schema import Cluster
from lengthwise.runs.folder import RunFolder
from lengthwise.train import executors
from lengthwise.train.cluster import ClusterJobs

LOCAL = {"study.cluster": {"engine": "local"}}


def test_each_worker_sees_one_gpu(pairs_recipe, tmp_path, monkeypatch):
    def meet():
        """Returns only once both workers are busy, so that neither takes both calls."""
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(executors.hardware, "pick_device", lambda _: torch.device("cuda"))
    executor, workers = executors.choose([load(pairs_recipe)] * 3, RunFolder(tmp_path), None)
    assert workers == 2
    with executor:
        futures = [executor.submit(meet) for _ in range(2)]
        assert {future.result() for future in futures} == {"5", "2"}


def test_a_study_of_jobs_trains_and_resumes(pairs_recipe, tmp_path, capsys):
    for _ in range(2):
        jobs.study(pairs_recipe, out=tmp_path, changes=LOCAL)
    assert "0 of 1 runs to go" in capsys.readouterr().err
    (run,) = RunFolder(tmp_path).members()
    assert (run.read_info()["finished"], run.read_info()["steps"]) == (True, 8)


def test_a_job_that_is_preempted_runs_again(tmp_path):
    def attempts(file):
        with Path(file).open("a") as log:
            log.write("x")
        if Path(file).read_text() == "x":
            signal.raise_signal(signal.SIGUSR2)
        return len(Path(file).read_text())

    with ClusterJobs(Cluster(engine="local"), tmp_path / "jobs", workers=1) as executor:
        assert executor.submit(attempts, tmp_path / "attempts").result() == 2


@pytest.mark.parametrize(
    ("cluster", "message"),
    [({}, "no sbatch"), ({"engine": "local", "slurm": {"partiton": "a"}}, "partiton.*partition")],
)
def test_a_cluster_that_cannot_be_used_leaves_no_folder(
    pairs_recipe, tmp_path, monkeypatch, cluster, message
):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=message):
        jobs.study(pairs_recipe, out=tmp_path / "study", changes={"study.cluster": cluster})
    assert not (tmp_path / "study").exists()
