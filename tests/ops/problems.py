"""Seeded inputs for the ops, and the comparison of a backend with the oracle."""

import hashlib
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lengthwise import ops
from tests.ops import oracle

RULES = ["gla_head", "gla_channel", "delta", "delta_channel"]
OPS = [*RULES, "ccq", "ccq_uncentered", "ccq_steps"]
TOLERANCE = 1e-4


def large(*values):
    return [pytest.param(value, marks=pytest.mark.large) for value in values]


def laid_out(x):
    """The same values, with the axes in a random order in memory, random gaps and an offset."""
    strides, reach = [0] * x.ndim, int(torch.randint(1, 3, ()))
    for axis in torch.randperm(x.ndim).tolist():
        strides[axis] = reach
        reach = reach * max(1, x.shape[axis]) + int(torch.randint(3, ()))
    offset = int(torch.randint(5, ()))
    # The memory ends with the last element, so that a sanitizer sees any read past it.
    size = offset + 1 + sum(max(0, n - 1) * s for n, s in zip(x.shape, strides, strict=True))
    memory = x.new_full([size], torch.nan if x.is_floating_point() else 1)
    return memory.as_strided(x.shape, strides, offset).copy_(x)


@dataclass
class Problem:
    op: str
    B: int = 2
    T: int = 37
    H: int = 2
    group: int = 1
    K: int = 8
    V: int = 12
    masked: bool = False
    lengths: tuple[int, ...] | None = None
    initial: bool = True
    decay: float = 0.02  # weak, or a lost state would go unnoticed
    seed: int = 0
    layouts: bool = False  # whether each tensor gets random strides

    def __post_init__(self):
        torch.manual_seed(self.seed)
        self._draw()
        for tensors in (self.inputs, self.options) if self.layouts else ():
            tensors |= {n: laid_out(x) for n, x in tensors.items() if torch.is_tensor(x)}

    def _draw(self):
        self.options = {}
        N = self.B
        if self.lengths is not None:
            self.B, self.T, N = 1, sum(self.lengths), len(self.lengths)
            self.options["cu_seqlens"] = torch.tensor([0, *self.lengths]).cumsum(0)
        B, T, H, HV, K, V = self.B, self.T, self.H, self.H * self.group, self.K, self.V
        if self.masked:
            self.options["mask"] = torch.rand(B, T) < 0.7
        if self.is_ccq:
            # A strong gate, and keys with a common mean and a dominant direction: with small λ and
            # random keys, a kernel that does nothing would pass.
            mean, direction = torch.randn(2, H, K)

            def keys(*shape):
                spread = 1.5 * torch.randn(*shape, H, 1) * direction
                return 2 * mean + spread + 0.5 * torch.randn(*shape, H, K)

            self.inputs = {
                "q": keys(B, T),
                "k": keys(B, T),
                "strength": 1 - torch.rand(B, T, H) / 5,
            }
            self.options["centered"] = self.op != "ccq_uncentered"
            if self.op == "ccq_steps":
                self.options["steps"] = 3
            if self.initial:
                self.inputs["earlier_keys"] = keys(N, 5)
            return
        channels = [K] if self.op.endswith("_channel") else []
        self.inputs = {
            "q": torch.randn(B, T, H, K),
            "k": F.normalize(torch.randn(B, T, H, K), dim=-1),
            "v": torch.randn(B, T, HV, V),
            "g": -self.decay * torch.rand(B, T, HV, *channels),
        }
        if self.op.startswith("delta"):
            self.inputs["beta"] = 2 * torch.rand(B, T, HV)
        if self.initial:
            self.inputs["state"] = torch.randn(N, HV, K, V)

    @property
    def is_ccq(self):
        return self.op.startswith("ccq")

    def run(self, backend, inputs):
        """The op's output and final state, as a tuple of tensors."""
        inputs = dict(inputs)
        common = {"output_final_state": True, "backend": backend, **self.options}
        if not self.is_ccq:
            op = ops.gated_delta_rule if self.op.startswith("delta") else ops.gla
            return op(initial_state=inputs.pop("state", None), **inputs, **common)
        moments = None
        if (keys := inputs.pop("earlier_keys", None)) is not None:
            _, moments = ops.ccq(keys, keys, keys[..., 0], output_final_state=True, backend=backend)
        q_clean, moments = ops.ccq(initial_state=moments, **inputs, **common)
        return q_clean, *moments.dense()

    def expect(self, inputs):
        return (oracle.ccq if self.is_ccq else oracle.recurrence)(**inputs, **self.options)


def with_gradients(function, inputs):
    """Every result by name: outputs, then the gradients of a fixed random weighting of them."""
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs = function(inputs)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(1), device="cpu")
    loss = sum((x.double() * draw(x.shape).bfloat16().to(x.device)).sum() for x in outputs)
    gradients = [torch.zeros_like(x) for x in inputs.values()]
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return {
        **{f"output {i}": x.detach() for i, x in enumerate(outputs)},
        **{f"d{name}": d for name, d in zip(inputs, gradients, strict=True)},
    }


def assert_near(actual, expected, tolerance=TOLERANCE, name="", floor=0.0):
    """The largest error is within `tolerance` of the largest expected value, or of `floor`."""
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (actual.double() - expected).abs().max().item()
        size = max(expected.abs().max().item(), floor)
        assert error <= tolerance * size, f"{name}: error {error:.3g} against {size:.3g}"


_ANSWERS = {}


def _digest(op, arguments):
    digest = hashlib.sha256(op.encode())
    for name, value in arguments.items():
        x = torch.as_tensor(value).detach().cpu().numpy()
        digest.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
    return digest.digest()


def assert_matches_oracle(problem, backend, tolerance=TOLERANCE):
    exact = {name: x.double() for name, x in problem.inputs.items()}
    # The oracle takes longest, and every backend asks it the same questions.
    question = _digest(problem.op, exact | problem.options)
    if question not in _ANSWERS:
        _ANSWERS[question] = with_gradients(problem.expect, exact)
    expected = _ANSWERS[question]
    actual = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    # CCQ subtracts unit-sized terms, so a result that is exactly zero (one token, or K = 1) keeps
    # their fp32 rounding.
    floor = 0.05 if problem.is_ccq else 0.0
    for name in expected:
        # So does fla-core, for g. That gradient is exactly zero where there is no state to decay.
        cancels = (backend, name) == ("triton", "dg") and not expected[name].any()
        assert_near(actual[name], expected[name], tolerance, name, 0.05 if cancels else floor)
    if problem.is_ccq:
        real = problem.options.get("mask", torch.tensor(True))[..., None, None]
        unit_q = oracle.unit(exact["q"]) * real
        corrections = actual["output 0"] - unit_q, expected["output 0"] - unit_q
        assert_near(*corrections, tolerance, "the correction", floor=0.01)
    return actual
