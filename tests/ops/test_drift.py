"""Results that must not wander: over a million tokens, between processes, or with the threads."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lengthwise import ops
from tests.ops import oracle
from tests.ops.problems import OPS, Problem, assert_near, with_gradients


def exact_correction(q, keys):
    q, keys = oracle.unit(q.double()), oracle.unit(keys.double())
    return -torch.cov(keys.T, correction=0) @ q


@pytest.mark.long
def test_statistics_hold_over_a_million_tokens(backend):
    torch.manual_seed(0)
    k = torch.randn(1, 1_000_000, 1, 8) + 2
    q, strength = torch.randn_like(k), torch.ones(k.shape[:3])
    # The token loop would take minutes, so it takes over for the last stretch only.
    split = 980_000 if backend == "reference" else 0
    _, moments = ops.ccq(q[:, :split], k[:, :split], strength[:, :split], output_final_state=True)
    rest = (x[:, split:] for x in (q, k, strength))
    q_clean, _ = ops.ccq(*rest, initial_state=moments, backend=backend)
    correction = q_clean[0, -1, 0] - oracle.unit(q[0, -1, 0])
    assert_near(correction, exact_correction(q[0, -1, 0], k[0, :, 0]), 1e-3)


@pytest.mark.long
def test_steps_add_to_large_statistics_without_drift(backend):
    torch.manual_seed(0)
    k, one = torch.randn(1, 1_000_000, 1, 8) + 2, torch.ones(1, 1)
    early, late = k.split([998_000, 2_000], dim=1)
    _, moments = ops.ccq(early, early, early[..., 0], output_final_state=True)
    q = torch.randn(1, 1, 8)
    for key in late.unbind(1):
        q_clean = ops.ccq_step(q, key, one, moments, backend=backend)
    assert_near((q_clean - oracle.unit(q))[0, 0], exact_correction(q[0, 0], k[0, :, 0]), 1e-3)


def all_results(backends):
    results = {}
    for backend in backends:
        for op in OPS:
            problem = Problem(op, B=3, T=150, group=2, K=24, V=80)
            results[backend, op] = with_gradients(
                lambda inputs, p=problem, b=backend: p.run(b, inputs), problem.inputs
            )
    return results


def test_two_processes_agree_to_the_bit(native, tmp_path):
    backends, path = ["reference", "torch", native], tmp_path / "results.pt"
    script = f"import torch, {__name__} as t; torch.save(t.all_results({backends}), {str(path)!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    torch.testing.assert_close(torch.load(path), all_results(backends), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("op", OPS)
def test_any_number_of_threads(native, op, threads):
    problem = Problem(op, B=1, H=1, T=150, V=200)
    expected = with_gradients(lambda inputs: problem.run("torch", inputs), problem.inputs)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual = with_gradients(lambda inputs: problem.run(native, inputs), problem.inputs)
    finally:
        torch.set_num_threads(before)
    for name in expected:
        assert_near(actual[name], expected[name], name=name)
