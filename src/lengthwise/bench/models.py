"""Whole models beside transformers', in fp32. Both sides have the allocator that `train` sets."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch

from lengthwise import allocator
from lengthwise.bench import peers, workloads
from lengthwise.bench.timing import Contest, fma_loop
from lengthwise.models import speed_up
from lengthwise.nn import GatedDeltaNet
from lengthwise.nn.basics import SwiGLU
from lengthwise.ops.backends.native import builds
from lengthwise.runs.comparisons import Comparison

# A sixth of Qwen3.5-0.8B: four of its 24 layers, and that share of its vocabulary.
QWEN_SIXTH = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "vocab_size": 248_320 // 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
QWEN_TOKENS = 1024
TINY_BATCH, TINY_LENGTH = 8, 512


def qwen_like(ours: Any) -> Any:
    names = ("vocab_size", "hidden_size", "intermediate_size", "tie_word_embeddings")
    mixer = ours.get_submodule("model.layers.0.attn")
    return peers.qwen_model(
        ["linear_attention"] * len(ours.model.layers),
        mixer.num_heads,
        mixer.key_size,
        **{name: getattr(ours.config, name) for name in names},
    )


def tiny(build: workloads.Build, rounds: int) -> Iterator[Comparison]:
    """lm-tiny beside Qwen3.5 layers of the same sizes, which do not have its CCQ to compute."""
    allocator.keep_freed_memory()
    ours = build("lm-tiny")
    theirs = qwen_like(ours)
    own, other = (workloads.training(m, TINY_BATCH, TINY_LENGTH) for m in (ours, theirs))
    contest = Contest("training step", f"lm-tiny, {TINY_BATCH} × {TINY_LENGTH}", rounds)
    yield contest.time(own, "transformers", other, 3)
    if builds.SUPPORTED:
        weights = sum(m.weight.numel() for m in ours.modules() if isinstance(m, torch.nn.Linear))
        flops = 6 * weights * TINY_BATCH * TINY_LENGTH
        yield contest.time(own, "its linear layers at the FMA limit", fma_loop(flops))
    for batch in (1, 8):
        own, other = (workloads.decoding(model, batch) for model in (ours, theirs))
        contest = Contest("decoding step", f"lm-tiny, batch {batch}", rounds)
        yield contest.time(own, "transformers", other, 3)
        stepwise = workloads.decoding(_without_shortcuts(ours), batch)
        yield contest.time(own, "its layers in Python", stepwise)


def _without_shortcuts(model: Any) -> Any:
    """A copy whose layers decode op by op, as any layer does that has a hook."""
    copy = deepcopy(model)
    for layer in copy.modules():
        if isinstance(layer, GatedDeltaNet | SwiGLU):
            layer.register_forward_pre_hook(lambda module, inputs: None)
    return copy


def sped_up(rounds: int) -> Iterator[Comparison]:
    allocator.keep_freed_memory()
    layer_types = ["linear_attention"] * 3 + ["full_attention"]
    stock = peers.qwen_model(layer_types, 16, 128, **QWEN_SIXTH)
    models = speed_up(deepcopy(stock)), stock
    ids = workloads.tokens(stock, 1, 100)
    with torch.no_grad():
        Contest("speed_up", "its logits", rounds).check(*([model(ids).logits] for model in models))
    for work, shape, build in (
        ("prefill", f"{QWEN_TOKENS:,} tokens", lambda m: workloads.prefill(m, QWEN_TOKENS)),
        (
            "training step",
            f"{QWEN_TOKENS:,} tokens",
            lambda m: workloads.training(m, 1, QWEN_TOKENS),
        ),
        ("decoding step", "batch 1", lambda m: workloads.decoding(m, 1)),
        ("decoding step", "batch 8", lambda m: workloads.decoding(m, 8)),
    ):
        own, other = map(build, models)
        yield Contest(f"speed_up, {work}", shape, rounds).time(own, "transformers", other)
