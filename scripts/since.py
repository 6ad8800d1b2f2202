"""Times whole training steps and long decoding beside those of an earlier commit.

    python scripts/since.py COMMIT runs/bench/bench.jsonl

The commit is built into build/since. Each side is a process of its own, and they take turns on the
earlier commit's recipes, at the default precision.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch

import lengthwise
from lengthwise.jobs import train

ROOT = Path(__file__).parents[1]
ROUNDS, CONTEXT, DECODED = 3, 20_480, 50
DECODING = f"attention at {CONTEXT:,} tokens"
STEPS = {"lm-tiny": 4, "lm-far": 6, "dat-small": 30}  # The first half warms up.
QUIET = {
    "train.log_every": 1,
    "train.validate_every": None,
    "eval": {"lengths": [16], "limit": 1, "tasks": []},
}
FULL_LENGTH = {"train.curriculum": None, "train.min_length": None}
WITH_COPY_HEAD = {"train.phases.0.copy_head": True}


def training_step(presets: Path, name: str) -> float:
    steps, text = STEPS[name], sorted(ROOT.glob("docs/*.md")) if name != "dat-small" else None
    with tempfile.TemporaryDirectory() as out:
        recipe = presets / f"{name}.yaml"
        changes = QUIET | FULL_LENGTH | (WITH_COPY_HEAD if name == "lm-far" else {})
        run = train(recipe, data=text, out=out, steps=steps, changes=changes)
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        clock = {row["step"]: row["seconds"] for row in rows if "loss" in row}
    return (clock[steps] - clock[steps // 2]) / (steps // 2)


@cache
def prefilled() -> tuple[Any, Any]:
    """A Transformer of lm-tiny's size, and its cache of a long context."""
    layers = [{"mixer": "attention", "num_heads": 3, "repeat": 4}]
    sizes = {"vocab_size": 4096, "hidden_size": 192, "intermediate_size": 576}
    model = lengthwise.LengthwiseForCausalLM(lengthwise.LengthwiseConfig(layers=layers, **sizes))
    output = model.eval()(torch.randint(4096, (1, CONTEXT)), use_cache=True, logits_to_keep=1)
    return model, {name: value for name, value in output.items() if name != "logits"}


@torch.no_grad()
def decoding_step() -> float:
    model, state = prefilled()
    token, started = torch.zeros(1, 1, dtype=torch.long), time.perf_counter()
    for _ in range(DECODED):
        output = model(token, use_cache=True, **state)
        state.update({name: output[name] for name in state})
    return (time.perf_counter() - started) / DECODED


def serve(presets: Path) -> None:
    """Answer each line of input with the seconds of one step."""
    for line in sys.stdin:
        work, threads = json.loads(line)
        torch.set_num_threads(threads)
        print(decoding_step() if work == DECODING else training_step(presets, work), flush=True)


def build(commit: str) -> Path:
    if not (built := ROOT / "build" / "since" / commit).exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", built]
        subprocess.run([*pip, f"git+{ROOT.as_uri()}@{commit}"], check=True)
    return built


def compare(commit: str, file: Path) -> None:
    # The earlier commit runs this file too, and may lack these.
    from lengthwise.bench.suites import processor
    from lengthwise.bench.timing import Contest, using_threads
    from lengthwise.runs.comparisons import Comparison

    built = build(commit)
    script = [__file__, "--serve", built / "lengthwise" / "presets"]
    # -S leaves out this checkout's editable install, which would come before any path.
    earlier = {**os.environ, "PYTHONPATH": os.pathsep.join([str(built), *site.getsitepackages()])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    machine = processor()
    with (
        subprocess.Popen([sys.executable, *script], **pipes) as ours,
        subprocess.Popen([sys.executable, "-S", *script], env=earlier, **pipes) as theirs,
    ):
        for work, threads in product([*STEPS, DECODING], (1, 2)):
            times: dict[Any, list[float]] = {ours: [], theirs: []}
            # Decoding is quick, and its first rounds are slowed by fresh memory.
            unused = ROUNDS if work == DECODING else 0
            for turn, side in product(range(unused + ROUNDS), times):
                print(json.dumps([work, threads]), file=side.stdin, flush=True)
                seconds = float(side.stdout.readline())
                if turn >= unused:
                    times[side].append(1000 * seconds)
            kind = "decoding step" if work == DECODING else "whole training step"
            with using_threads(threads):
                contest = Contest(kind, work, ROUNDS)
                found = contest.result("ms", times[ours], commit, times[theirs])
            Comparison.add(file, [found.model_copy(update={"machine": machine})])
            print(f"{work}, {threads} threads: {found.ratio:.2f} times as fast as {commit}")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(Path(sys.argv[2]))
    else:
        compare(sys.argv[1], Path(sys.argv[2]))
