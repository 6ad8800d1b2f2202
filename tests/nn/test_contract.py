"""What every mixer promises."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from lengthwise.models.layers import build_mixer
from lengthwise.nn import CCQ
from lengthwise.nn.linear_mixer import LinearMixer
from tests.zoo import MIXERS, WIDTH, close, randomise


@pytest.fixture(params=MIXERS)
def mixer(request):
    return randomise(build_mixer(MIXERS[request.param], WIDTH, 1e-6))


def inputs(*shape):
    return torch.randn(*shape, WIDTH) + 0.5


def tensors(state):
    return [x for x in pytree.tree_leaves(state) if x is not None]


def test_is_causal_and_remembers(mixer):
    x = inputs(1, 12).requires_grad_()
    (gradient,) = torch.autograd.grad(mixer(x)[0][0, 8].square().sum(), x)
    reached = gradient[0].abs().sum(-1) > 0
    assert reached.tolist() == [True] * 9 + [False] * 3


@pytest.mark.parametrize("inplace", [False, True])
@torch.no_grad()
def test_continues_from_its_state(mixer, inplace):
    x, state, parts = inputs(2, 70), None, []
    for part in x.split([5, 2, 1, 1, 61], 1):
        y, state = mixer(part, state, inplace=inplace)
        parts.append(y)
    close(torch.cat(parts, 1), mixer(x)[0])


def test_gradients_pass_through_the_state(mixer):
    x = inputs(2, 20).requires_grad_()
    later = mixer(x[:, 9:], mixer(x[:, :9])[1])[0]
    wanted = torch.autograd.grad(mixer(x)[0][:, 9:].square().sum(), x)
    close(torch.autograd.grad(later.square().sum(), x), wanted)


@torch.no_grad()
def test_leaves_a_given_state_alone(mixer):
    state = mixer(inputs(2, 5))[1]
    before = [x.clone() for x in tensors(state)]
    mixer(inputs(2, 1), state)
    assert all(map(torch.equal, tensors(state), before))


@pytest.mark.parametrize("sizes", [[24], [2, 1, 1, 9, 1, 10]])
@torch.no_grad()
def test_a_masked_token_does_not_exist(mixer, sizes):
    x, mask = inputs(4, 24), torch.rand(4, 24) < 0.6
    mask[0, :3], mask[1, -3:], mask[2], after = False, False, False, inputs(4, 3)
    state, parts = None, []
    poisoned = x.masked_fill(~mask[..., None], torch.nan)
    for part, flags in zip(poisoned.split(sizes, 1), mask.split(sizes, 1), strict=True):
        y, state = mixer(part, state, flags, inplace=True)
        parts.append(y)
    y, later = torch.cat(parts, 1), mixer(after, state)[0]
    assert not y[~mask].any()
    for row in range(4):
        alone = mixer(torch.cat([x[row, mask[row]], after[row]])[None])[0][0]
        close(torch.cat([y[row, mask[row]], later[row]]), alone)


@pytest.mark.parametrize("masked", [False, True])
def test_packed_sequences_do_not_meet(mixer, masked):
    lengths = [3, 1, 0, 66]
    x, offsets = inputs(1, 70).requires_grad_(), torch.tensor([0, *lengths]).cumsum(0)
    mask = torch.rand(1, 70) < (0.8 if masked else 2)
    y, state = mixer(x, None, mask if masked else None, offsets)
    after = inputs(4, 2)
    later = mixer(after.view(1, 8, WIDTH), state, None, torch.arange(0, 9, 2))[0].view(4, 2, WIDTH)
    for n, (own, out, real) in enumerate(
        zip(*(z[0].split(lengths) for z in (x, y, mask)), strict=True)
    ):
        close(torch.cat([out[real], later[n]]), mixer(torch.cat([own[real], after[n]])[None])[0][0])
    assert not torch.autograd.grad(y[:, 4:].square().sum(), x)[0][:, :4].any()


def test_matches_itself_in_fp64_on_the_token_loop(mixer):
    exact, x = copy.deepcopy(mixer).double(), inputs(2, 37)
    for module in exact.modules():
        if isinstance(module, LinearMixer | CCQ):
            module.backend = "reference"
    results = []
    for layer, given in ((mixer, x), (exact, x.double())):
        y = layer(given)[0]
        results.append([y, *torch.autograd.grad(y.square().mean(), list(layer.parameters()))])
    close([got.double() for got in results[0]], results[1])


def test_runs_in_bf16(mixer):
    x = inputs(2, 20)
    wanted = mixer(x)[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = mixer(x)[0]
    cast = mixer.bfloat16()(x.bfloat16())[0]
    assert cast.dtype == torch.bfloat16
    for y in (mixed, cast):
        assert (y.float() - wanted).norm() < 0.05 * wanted.norm()


def test_bad_arguments_are_named(mixer):
    x = inputs(2, 4)
    with pytest.raises(ValueError, match="x must"):
        mixer(x[..., 1:])
    with pytest.raises(ValueError, match="mask"):
        mixer(x, mask=torch.ones(2, 5, dtype=torch.bool))
    with pytest.raises(ValueError, match="cu_seqlens"):
        mixer(x, cu_seqlens=torch.tensor([0, 4]))
    with pytest.raises(TypeError, match="state"):
        mixer(x, torch.zeros(2))
    with pytest.raises(ValueError, match="state"):
        mixer(x[:1], mixer(x)[1])
