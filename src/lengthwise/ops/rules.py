"""The recurrences, each as one typed value that contains its inputs. Every backend takes these.

A rule says what a token writes, which is all that the reference backend needs. A faster backend
lists the rules that it has, and declines the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rule:
    """Decay, write, read: ``S = diag(exp(g)) S``, ``S += k uᵀ``, ``o = scale · Sᵀ q``.

    The leading axes are [B, T], or [B] for one token. The fields of a subclass are by value head.
    """

    name: ClassVar[str]

    q: Tensor  # [..., H, K]
    k: Tensor  # [..., H, K]
    v: Tensor  # [..., HV, V]
    g: Tensor  # [..., HV, K] for a decay by channel, or [..., HV, 1] by head

    def written(self, read: Callable[[Tensor], Tensor]) -> Tensor:
        """u, for one token. `read` gives Sᵀ x of the decayed state."""
        raise NotImplementedError

    @property
    def decays_by_channel(self) -> bool:
        return self.g.shape[-1] > 1

    def tensors(self) -> list[Tensor]:
        """In the order of the fields."""
        return list(vars(self).values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(function, self.tensors()))

    def by_value_head(self) -> Self:
        """With q and k repeated for each value head that shares them."""
        group = self.v.shape[-2] // self.q.shape[-2]
        if group == 1:
            return self
        q, k = (x.repeat_interleave(group, dim=-2) for x in (self.q, self.k))
        return replace(self, q=q, k=k)


@dataclass(frozen=True, eq=False)
class GLA(Rule):
    name = "gla"

    def written(self, read: Callable[[Tensor], Tensor]) -> Tensor:
        return self.v


@dataclass(frozen=True, eq=False)
class Delta(Rule):
    """Writes only what the state does not already recall."""

    name = "delta"

    beta: Tensor  # [..., HV]

    def written(self, read: Callable[[Tensor], Tensor]) -> Tensor:
        return self.beta[..., None] * (self.v - read(self.k))


def beta_of(rule: Rule) -> Tensor | None:
    """For the kernels that serve both rules, and skip the correction where there is no β."""
    return rule.beta if isinstance(rule, Delta) else None


@dataclass(frozen=True, eq=False)
class Cleaning:
    """The inputs of CCQ, with the same leading axes as a rule's."""

    q: Tensor  # [..., H, K]
    k: Tensor  # [..., H, K]
    strength: Tensor  # λ, [..., H]
    centered: bool
    steps: int = 1
