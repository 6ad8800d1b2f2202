"""A user's file, as the tests of extensions import it. It uses public names alone."""

from dataclasses import dataclass

import torch

import lengthwise
from lengthwise.nn.mixer import Mixer


@dataclass
class Total:
    sums: torch.Tensor


@lengthwise.register_mixer("leaky")
class Leaky(Mixer[Total]):
    def __init__(self, width, bias=4.0):
        super().__init__(width)
        self.gate = torch.nn.Linear(width, width)
        torch.nn.init.constant_(self.gate.bias, bias)
        self.mixing = torch.nn.Parameter(torch.eye(width))
        self.register_buffer("gains", torch.linspace(1, 2, width), persistent=False)
        self.offset = torch.full((width,), 0.25)
        self.o_proj = torch.nn.Linear(width, width)

    def mix(self, x, state, call):
        keeps, written = self.gate(x).sigmoid(), x @ self.mixing * self.gains + self.offset
        if call.mask is not None:
            keeps, written = keeps.where(call.mask[..., None], 1), written * call.mask[..., None]
        before = x.new_zeros(call.sequences, x.shape[2]) if state is None else state.sums
        packed = call.cu_seqlens is not None
        offsets = call.cu_seqlens.tolist() if packed else [0, x.shape[1]]
        outputs, ends = [], []
        for n, sums in enumerate(before.split(1) if packed else [before]):
            for t in range(offsets[n], offsets[n + 1]):
                outputs.append(sums := keeps[:, t] * sums + written[:, t])
            ends.append(sums)
        return self.o_proj(torch.stack(outputs, 1)), Total(torch.cat(ends))


@lengthwise.register_task("mirror")
class Mirror(lengthwise.Task):
    vocab_size: int = 5

    def draw(self, rng, rows, length):
        inputs = rng.integers(self.vocab_size, size=(rows, length))
        return lengthwise.Examples(inputs, inputs[:, ::-1])
