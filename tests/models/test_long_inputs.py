"""The copy head, reading a prompt, and passing a state by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from lengthwise import LengthwiseCache, UserError, hardware
from lengthwise.models import backbone, causal_lm
from tests import zoo
from tests.zoo import close, tokens


def test_the_copy_head_follows_its_formula():
    model, x = zoo.model("copying"), tokens(1, 30)
    base, head = model.model(x), model.model.copy_head
    (lookup,) = base.lookups
    scores = torch.einsum("hk,hsk->hs", lookup.q[0, :, -1], lookup.cache.joined().keys[0])
    odds = (
        lookup.gates[0, :, -1] + head.trust * (scores.logsumexp(1) - math.log(30 / 10) - 6)
    ).exp()
    copied = odds @ scores.softmax(1) @ F.one_hot(x[0], zoo.VOCABULARY).float()
    wanted = (model.lm_head(base.last_hidden_state[0, -1]).softmax(0) + copied) / (1 + odds.sum())
    assert copied.sum() > 0.3
    close(model(x).logits[0, -1].exp(), wanted)
    close(model(x, logits_to_keep=torch.tensor([29, 4])).logits, model(x).logits[:, [29, 4]])
    model.set_attention(False)
    close(model(x).logits, model.lm_head(model.model(x).last_hidden_state))


@pytest.mark.parametrize("packed", [False, True])
def test_the_blocked_loss_with_a_copy_head_is_that_of_its_logits(packed):
    model, x, results = zoo.model("copying"), tokens(1, 200), []
    options = {"cu_seqlens": torch.tensor([0, 3, 3, 200])} if packed else {}
    options["target_weights"] = torch.rand(1, 200)
    for output_logits in (True, False):
        loss = model(x, labels=x, output_logits=output_logits, **options).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    close(*results)


@pytest.mark.parametrize("name", zoo.MODELS)
@torch.no_grad()
def test_reading_a_prompt_gives_the_same_continuation(name, monkeypatch):
    monkeypatch.setattr(backbone, "PROMPT_PIECE", 16)
    monkeypatch.setattr(causal_lm, "WORTH_SKIPPING", 16)
    model, x, mask = zoo.model(name), tokens(2, 150), torch.ones(2, 150, dtype=torch.bool)
    mask[0, :20] = False
    cache = LengthwiseCache()
    close(model(x, mask, cache=cache, logits_to_keep=2).logits, model(x, mask).logits[:, -2:])
    assert cache.length == 150


def test_with_attention_last_the_work_is_linear_in_the_prompt(monkeypatch):
    model, attend, calls = zoo.model("copying"), F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(a) or attend(*a, **k)
    )
    model.generate(tokens(1, 3000), max_new_tokens=2)
    assert all(q.shape[2] == 1 for q, *_ in calls)

    def operations(length):
        with FlopCounterMode(display=False) as counter:
            model.read(tokens(1, length), LengthwiseCache())
        return counter.get_total_flops()

    one, two, five = (operations(2048 * pieces) for pieces in (1, 2, 5))
    assert five - two == 3 * (two - one)


def test_a_length_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    model, cache = zoo.model("copying"), LengthwiseCache()
    model.read(tokens(1, 1000), cache)
    each = model.model.bytes_per_token()
    model.read(tokens(1, 1000), longer := cache.copy())
    assert longer.nbytes - cache.nbytes == 1000 * each
    monkeypatch.setattr(hardware, "memory", lambda device: 1500 * each)
    with pytest.raises(UserError, match="At most 1,500 tokens fit"):
        model.read(tokens(1, 501), cache)
    assert cache.length == 1000


@pytest.mark.parametrize("name", ["copying", "parallel", "attention-window"])
def test_detach_truncates_backpropagation_and_keeps_the_state(name):
    model, x, cache = zoo.model(name), torch.arange(20)[None], LengthwiseCache()
    model(x[:, :10], cache=cache).logits.sum().backward()
    model.zero_grad()
    later = model(x[:, 10:], cache=cache.detach()).logits
    close(later, model(x).logits[:, 10:])
    later.square().sum().backward()
    reached = model.get_input_embeddings().weight.grad.abs().sum(1) > 0
    assert reached[:20].tolist() == [False] * 10 + [True] * 10
