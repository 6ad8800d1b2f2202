"""Prompts of an exact length, with one fact hidden at a chosen depth."""

import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lengthwise.data.text.shards import Shards
from lengthwise.errors import UserError
from lengthwise.evaluate.evaluator import Request
from lengthwise.evaluate.reader import TextReader
from lengthwise.progress import note
from lengthwise.runs.results import Condition

FILLER = " The tide comes in. The boats go out. The gulls fly home. So the day goes by."
INTRODUCTION = "A secret {kind} is hidden in this text. Remember it, because you will be asked.\n\n"
CLAIM = " The secret {kind} for {key} is"
QUESTION = "\n\nWhat is the secret {kind} for {key}?"
ADJECTIVES = ["amber", "brisk", "frozen", "gilded", "hollow", "mossy", "rusty", "velvet"]
NOUNS = ["anchor", "badger", "comet", "falcon", "glacier", "lantern", "orchid", "walnut"]
# How far a needle may move in order to follow a sentence: in tokens, and as a share of the text.
REACH, REACH_SHARE = 64, 0.05


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    value: str
    # Places among the tokens. The text is the haystack with the needle in it.
    text: range
    needle: range
    answer: range  # the needle's value


class Haystack:
    """The user's text, or else a few sentences over and over. A text that is too short repeats."""

    def __init__(self, reader: TextReader, shards: Shards | None = None) -> None:
        self.reader, self.shards = reader, shards
        self.tokens = np.array(reader.encode(FILLER)) if shards is None else shards.tokens

    def prompt(self, kind: str, length: int, depth: float, index: int) -> Prompt:
        """`kind` is "number" or "UUID". Example `index` has one needle at all lengths."""
        draw, encode = random.Random(f"{kind} {depth:g} {index}"), self.reader.encode
        words = {"kind": kind, "key": f"{draw.choice(ADJECTIVES)}-{draw.choice(NOUNS)}"}
        number, code = draw.randrange(10**6, 10**7), uuid.UUID(int=draw.getrandbits(128), version=4)
        value = str(code if kind == "UUID" else number)
        head = self.reader.opening + encode(INTRODUCTION.format(**words))
        claim, answer, stop = encode(CLAIM.format(**words)), encode(f" {value}"), encode(".")
        needle, tail = claim + answer + stop, encode(QUESTION.format(**words)) + claim

        room = length - len(head) - len(needle) - len(tail)
        if room < 1:
            raise UserError(
                f"A length of {length} is too short for a needle task: the needle and the question "
                f"alone take {length - room} tokens."
            )
        hay = self._take(draw.random(), room)
        at = self._break_near(hay, round(depth * room))
        first, value_first = len(head) + at, len(head) + at + len(claim)
        return Prompt(
            head + hay[:at] + needle + hay[at:] + tail,
            value,
            text=range(len(head), length - len(tail)),
            needle=range(first, first + len(needle)),
            answer=range(value_first, value_first + len(answer)),
        )

    def _take(self, share: float, count: int) -> list[int]:
        """Tokens from this far into the text on, without the marks between its documents."""
        marks = [self.reader.encoder.start, self.reader.encoder.end]
        start, found = int(share * len(self.tokens)) if self.shards else 0, list[int]()
        while len(found) < count:
            block = self.tokens[(start + np.arange(count)) % len(self.tokens)]
            found += block[~np.isin(block, marks)].tolist()
            start += count
        return found[:count]

    def _break_near(self, hay: list[int], wanted: int) -> int:
        """The nearest end of a sentence, or else of a word."""
        if wanted in (0, len(hay)):
            return wanted
        reach = min(REACH, int(REACH_SHARE * len(hay)))
        near = range(max(1, wanted - reach), min(len(hay), wanted + reach + 1))
        places = sorted(near, key=lambda at: abs(at - wanted))
        pairs = {
            at: (self.reader.decode([hay[at - 1]]), self.reader.decode(hay[at - 1 : at + 1]))
            for at in places
        }
        words = [at for at, (last, both) in pairs.items() if both[len(last) :][:1].isspace()]
        sentences = [at for at in words if pairs[at][0].endswith((".", "!", "?"))]
        return (sentences or words or [wanted])[0]


def haystacks(
    request: Request, task: str, longest: int, *, filler: bool
) -> Iterator[tuple[Condition, Haystack]]:
    """One for each of the request's corpora, or else the one of filler."""
    if filler:
        yield {}, Haystack(request.reader)
        return
    for name, text in request.texts(task).items():
        if len(text.tokens) < longest:
            note(f"{name} has only {len(text.tokens):,} tokens, so longer haystacks repeat it.")
        yield {"corpus": name}, Haystack(request.reader, text)
