"""A rule is one typed value. A backend that lacks it declines, and the next one runs it."""

from dataclasses import dataclass

import pytest
import torch

from lengthwise import ops
from lengthwise.ops import recurrence
from lengthwise.ops.packing import Layout
from lengthwise.ops.rules import Rule


@dataclass(frozen=True)
class Halved(Rule):
    name = "halved"

    def written(self, read):
        return self.v / 2


def test_a_new_rule_runs_on_the_reference_backend():
    q, k, v, g = torch.rand(4, 2, 9, 2, 4)
    rule, rows = Halved(q=q, k=k, v=v, g=-g), Layout(None, None)
    with pytest.warns(UserWarning, match="no kernel for the rule 'halved'"):
        o, _ = recurrence.run(rule, None, None, False, rows, None)
    torch.testing.assert_close(o, ops.gla(q, k, v / 2, -g)[0])
    with pytest.raises(RuntimeError, match="'torch' cannot run this"):
        recurrence.run(rule, None, None, False, rows, "torch")
