"""Turns the tasks that a text model is asked for into work, checking all before any of it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from lengthwise.data.documents import TextFiles, Texts
from lengthwise.data.records import Reading
from lengthwise.data.shards import Shards
from lengthwise.data.text import prepare_scored
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate import benchmarks, geometry, needles, perplexity
from lengthwise.evaluate.haystack import Haystack
from lengthwise.evaluate.reader import TextReader
from lengthwise.evaluate.settings import EvalOptions
from lengthwise.progress import note
from lengthwise.runs.results import Condition, Score

# What a piece of work adds to the condition, and the work itself.
Work = tuple[Condition, Callable[[], list[Score]]]

SUITES = {**benchmarks.SUITES, "niah": list(needles.TASKS)}
BY_LENGTH = ["perplexity", *needles.TASKS, geometry.TASK]


def expand(names: list[str]) -> list[str]:
    known = [*BY_LENGTH, *SUITES, *benchmarks.TASKS]
    for name in names:
        if name not in known:
            raise UserError(f"This model cannot be scored on {name!r}. {suggest(name, known)}")
    return list(dict.fromkeys(task for name in names for task in SUITES.get(name, [name])))


@dataclass
class TextTasks:
    reader: TextReader
    corpora: dict[str, Path]
    benchmarks: Path | None
    lengths: list[int] | None
    usual_lengths: list[int]  # for perplexity
    limit: int | None
    options: EvalOptions

    def plan(self, names: list[str]) -> list[Work]:
        tasks = expand(names or ["perplexity"])
        if self.lengths and not set(tasks) & set(BY_LENGTH):
            raise UserError("These tasks have their own lengths. To cap them: --set max_length=N.")
        if self.options.max_length and not set(tasks) & set(benchmarks.TASKS):
            raise UserError("max_length caps only lm-eval's tasks. These take --lengths.")
        return [work for task in tasks for work in self._work(task)]

    def _work(self, task: str) -> list[Work]:
        reader, limit, depths = self.reader, self.limit, self.options.depths
        if task in benchmarks.TASKS:
            from lengthwise.evaluate.harness import scoring, tasks

            loaded = tasks.load(task, self.benchmarks)
            return [({}, partial(scoring.score, reader, loaded, limit, self.options.max_length))]
        if task == "perplexity":
            lengths = self.lengths or self.usual_lengths
            reader.check_length(max(lengths))
            texts = self._texts("Perplexity").items()
            for name, shards in texts:
                perplexity.check(shards, lengths, name)
            return [
                ({"corpus": name}, partial(perplexity.score, reader, shards, lengths, limit, name))
                for name, shards in texts
            ]

        work: list[Work] = []
        lengths = self.lengths or (geometry.LENGTHS if task == geometry.TASK else needles.LENGTHS)
        filler = task == needles.PASS_KEY or (task == geometry.TASK and not self.corpora)
        for name, text in ({"": None} if filler else self._texts(task)).items():
            haystack = Haystack(reader, text)
            if text is not None and len(text.tokens) < max(lengths):
                note(f"{name} has only {len(text.tokens):,} tokens, so longer haystacks repeat it.")
            if task == geometry.TASK:
                list(geometry.prompts(haystack, lengths, depths, limit))
                job = partial(geometry.score, haystack, lengths, depths, limit)
            else:
                needles.check(haystack, task, lengths, depths, limit)
                job = partial(needles.score, haystack, task, lengths, depths, limit)
            work.append(({"corpus": name} if name else {}, job))
        return work

    def _texts(self, task: str) -> dict[str, Shards]:
        if not self.corpora:
            raise UserError(f"{task} needs text. Pass --data with a text file or a folder.")
        return self._shards

    @cached_property
    def _shards(self) -> dict[str, Shards]:
        return {
            name: prepare_scored(self._open(path), self.reader.encoder)
            for name, path in self.corpora.items()
        }

    def _open(self, path: Path) -> TextFiles | Texts:
        """The name of a LongBench task stands for its documents."""
        if str(path) not in benchmarks.LONGBENCH or path.exists():
            return TextFiles.find([path], Reading(self.options.column, self.options.encoding, ""))
        from lengthwise.evaluate.harness import tasks

        rows = tasks.load(str(path), self.benchmarks).eval_docs
        return Texts(list(dict.fromkeys(row["context"] for row in rows)))
