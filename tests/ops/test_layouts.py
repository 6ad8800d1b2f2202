"""Packing, strides and offsets: where a kernel reads the wrong memory."""

from itertools import pairwise

import pytest
import torch

from tests.ops.problems import OPS, Problem, assert_matches_oracle

every_op = pytest.mark.parametrize("op", OPS)


@every_op
def test_packed_documents_equal_separate_runs(backend, op):
    problem = Problem(op, lengths=(3, 1, 66), initial=False)
    inputs = {name: x.requires_grad_() for name, x in problem.inputs.items()}
    packed = problem.run(backend, inputs)[0]
    for start, end in pairwise(problem.options.pop("cu_seqlens").tolist()):
        alone = problem.run(backend, {name: x[:, start:end] for name, x in inputs.items()})[0]
        torch.testing.assert_close(packed[:, start:end], alone)
        loss = packed[:, start:end].sum()
        for d in torch.autograd.grad(loss, list(inputs.values()), retain_graph=True):
            assert not d[:, :start].any()
            assert not d[:, end:].any()


@every_op
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_empty_document_keeps_its_state(backend, op, dtype):
    problem = Problem(op, lengths=(3, 0, 2))
    problem.options["cu_seqlens"] = problem.options["cu_seqlens"].to(dtype)
    assert_matches_oracle(problem, backend)


@every_op
@pytest.mark.parametrize(
    ("B", "offsets"),
    [
        (1, [0, 3]),
        (1, [0, 9]),
        (1, [1, 5]),
        (1, [0, 4, 2, 5]),
        (1, [0, -1, 5]),
        (1, []),
        (2, [0, 5]),
    ],
    ids=str,
)
def test_bad_offsets_are_refused(backend, op, B, offsets):
    problem = Problem(op, B=B, T=5, initial=False)
    problem.options["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"^cu_seqlens"):
        problem.run(backend, problem.inputs)


@every_op
def test_inputs_split_from_one_tensor_and_a_broadcast_gradient(backend, op):
    problem = Problem(op, K=8, V=8, initial=False)
    names = [name for name in "qkv" if name in problem.inputs]
    fused = torch.cat([problem.inputs[name] for name in names], -1).requires_grad_()

    def run(prepare, reduce):
        parts = dict(zip(names, map(prepare, fused.split(8, -1)), strict=True))
        o = problem.run(backend, problem.inputs | parts)[0]
        return o, torch.autograd.grad(reduce(o), fused)

    torch.testing.assert_close(
        run(lambda x: x, torch.sum),
        run(torch.Tensor.contiguous, lambda o: (o * torch.ones_like(o)).sum()),
    )


@every_op
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "token"])
def test_rows_past_two_billion_elements(backend, op, axis, tmp_path):
    if backend == "triton":
        pytest.skip("It copies strided inputs.")
    problem = Problem(op, B=2, T=2, initial=False)
    problem.inputs = {name: x.bfloat16() for name, x in problem.inputs.items()}
    # A sparse file, so that only the touched pages cost memory.
    far = 2**31 + 4096
    path = str(tmp_path / "sparse")
    memory = torch.from_file(path, shared=True, size=far + 4096, dtype=torch.bfloat16)
    views = {}
    for i, (name, x) in enumerate(problem.inputs.items()):
        strides = list(x.stride())
        strides[axis] = far
        views[name] = memory.as_strided(x.shape, strides, 512 * i).copy_(x)
    torch.testing.assert_close(problem.run(backend, views), problem.run(backend, problem.inputs))
