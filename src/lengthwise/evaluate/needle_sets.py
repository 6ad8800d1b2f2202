"""RULER's tasks with several needles: several keys, values or queries, and variable tracking."""

import random
import string
from typing import NamedTuple

from lengthwise.evaluate.haystack import Haystack, draw_value

COUNT = 4  # of keys, values or queries, and the hops of a variable
KIND = "number"


class Question(NamedTuple):
    tokens: list[int]
    answers: list[str]  # Each that the reply contains earns its share of the point.


def several_keys(haystack: Haystack, length: int, depth: float, draw: random.Random) -> Question:
    """One of four is asked for. The others are distractors."""
    keys, values = _keys(haystack, draw), _values(draw)
    return Question(_prompt(haystack, keys, values, keys[0], length, depth, draw), values[:1])


def several_values(haystack: Haystack, length: int, depth: float, draw: random.Random) -> Question:
    key, values = haystack.draw_key(draw), _values(draw)
    asked = f"{key} (all {COUNT} of them)"
    return Question(_prompt(haystack, [key] * COUNT, values, asked, length, depth, draw), values)


def several_queries(haystack: Haystack, length: int, depth: float, draw: random.Random) -> Question:
    keys, values = _keys(haystack, draw), _values(draw)
    asked = f"{', '.join(keys[:-1])} and {keys[-1]}"
    return Question(_prompt(haystack, keys, values, asked, length, depth, draw), values)


def variable_tracking(
    haystack: Haystack, length: int, depth: float, draw: random.Random
) -> Question:
    """A value is handed from name to name. The depth is that of the first assignment."""
    encode = haystack.reader.encode
    value = str(draw.randrange(10**4, 10**5))
    names: list[str] = []
    while len(set(names)) <= COUNT:
        names = ["".join(draw.choices(string.ascii_uppercase, k=5)) for _ in range(COUNT + 1)]
    depths = [depth, *sorted(draw.uniform(depth, 1) for _ in range(COUNT))]
    steps = [f" Let {name} = {given}." for name, given in zip(names, [value, *names], strict=False)]
    head = haystack.reader.opening + encode("Follow the variables that are set in this text.\n\n")
    tail = encode(
        f"\n\nWhich variables equal {value}? The {len(names)} variables that equal {value} are"
    )
    needles = list(zip(depths, map(encode, steps), strict=True))
    return Question(haystack.hide(head, needles, tail, length, draw.random())[0], names)


def _keys(haystack: Haystack, draw: random.Random) -> list[str]:
    keys: dict[str, None] = {}
    while len(keys) < COUNT:
        keys[haystack.draw_key(draw)] = None
    return list(keys)


def _values(draw: random.Random) -> list[str]:
    return [draw_value(draw, KIND) for _ in range(COUNT)]


def _prompt(
    haystack: Haystack,
    keys: list[str],
    values: list[str],
    asked: str,
    length: int,
    depth: float,
    draw: random.Random,
) -> list[int]:
    """The first needle lies at the depth, and the others anywhere."""
    encode = haystack.reader.encode
    needles: list[tuple[float, list[int]]] = []
    for key, value in zip(keys, values, strict=True):
        claim = haystack.wording.claim.format(kind=KIND, key=key)
        place = draw.random() if needles else depth
        needles.append((place, encode(claim) + encode(f" {value}") + encode(".")))
    head, tail = haystack.opening(KIND, asked), haystack.ending(KIND, asked)
    return haystack.hide(head, sorted(needles), tail, length, draw.random())[0]
