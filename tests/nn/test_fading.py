"""The option `fading` of CCQ, in every linear mixer."""

import pytest
import torch

from lengthwise import check_mixer, nn
from tests import zoo

WITH_CCQ = ["gated-deltanet-ccq", "gla-ccq", "kda-bounded-ccq", "delta-product-ccq", "mamba2-ccq"]


def fading(name):
    entry = zoo.MIXERS[name]
    return {**entry, "ccq": {**entry["ccq"], "fading": True}}


@pytest.mark.parametrize("name", WITH_CCQ)
def test_it_meets_the_contract_of_a_mixer(name):
    options = fading(name)
    assert check_mixer(options.pop("mixer"), **options) is None


@pytest.mark.parametrize("name", WITH_CCQ)
def test_moments_fade_by_the_mean_decay_of_the_memories_that_a_key_head_writes(name, monkeypatch):
    mixer, seen = zoo.model([fading(name)]).blocks()[0].attn, {}
    recall = mixer.recall

    def watched(rule, *arguments, **options):
        seen["memory"] = rule.g
        return recall(rule, *arguments, **options)

    monkeypatch.setattr(mixer, "recall", watched)
    mixer.ccq.register_forward_hook(lambda _, inputs, outputs: seen.update(moments=inputs[-1]))
    mixer(torch.randn(2, 9, zoo.WIDTH))
    groups = seen["memory"].chunk(mixer.num_heads, 2)
    wanted = torch.stack([group.mean((2, 3)) for group in groups], -1)
    assert wanted.std() > 0
    torch.testing.assert_close(seen["moments"], wanted)


def test_it_is_refused_without_a_decay():
    q = torch.randn(1, 5, 2, 4)
    with pytest.raises(ValueError, match="fading needs the memory's log decay"):
        nn.CCQ(2, 4, fading=True)(q, q)


def test_the_first_weights_are_those_of_steady_moments():
    models = []
    for entry in (zoo.MIXERS["gla-ccq"], fading("gla-ccq")):
        torch.manual_seed(0)
        models.append(zoo.fresh_model([entry]))
    assert zoo.same_weights(*models)
