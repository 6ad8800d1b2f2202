"""The gated delta rule in fp32 on a CPU, beside the function that transformers runs there."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise import ops
from lengthwise.bench.peers import Op, transformers_delta_rule
from lengthwise.bench.timing import Comparison, interleave

# B, T, H, K, V
SHAPES = {
    "small": (16, 256, 4, 32, 64),
    "qwen": (1, 2048, 16, 128, 128),
    "paper": (1, 4096, 4, 256, 512),
}
AGREEMENT = 1e-4


def compare(name: str, shape: tuple[int, int, int, int, int], rounds: int) -> Iterator[Comparison]:
    B, T, H, K, V = shape
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    q, k = (F.normalize(draw(B, T, H, K), dim=-1) for _ in range(2))
    g, beta = F.logsigmoid(draw(B, T, H) + 4), draw(B, T, H).sigmoid()
    inputs, d_output = [q, k, draw(B, T, H, V), g, beta], draw(B, T, H, V)

    def forward(op: Op) -> list[Tensor]:
        return [op(*inputs)[0]]

    def both_ways(op: Op) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return list(torch.autograd.grad(op(*leaves)[0], leaves, d_output))

    rivals = (ops.gated_delta_rule, transformers_delta_rule())
    for work, run in (("forward", forward), ("forward and backward", both_ways)):
        ours, peer = (partial(run, op) for op in rivals)
        for got, wanted in zip(ours(), peer(), strict=True):
            if not (error := (got - wanted).norm() / wanted.norm()) < AGREEMENT:
                raise RuntimeError(f"The {work} results differ by {error:.1e} at the {name} shape")
        figures = interleave(ours, peer, rounds)
        yield Comparison(
            f"delta rule {work}", name, "transformers", torch.get_num_threads(), *figures
        )
