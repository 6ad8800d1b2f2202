"""Opens one of lm-eval's tasks, on the Hub's data or on a folder's."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from lengthwise.errors import Argument, UserError, first_line
from lengthwise.progress import note
from lengthwise.textio import read_json_lines

# Where lm-eval keeps a task, if not under its name. Indexing all of its tasks takes many seconds.
FOLDERS = {
    "arc": "arc",
    "boolq": "super_glue/boolq",
    "lambada": "lambada",
    "longbench": "longbench",
    "social": "siqa",
}


class _Task(ConfigurableTask):  # type: ignore[misc]
    def build_all_requests(self, **options: Any) -> None:
        with redirect_stderr(io.StringIO()):  # lm-eval has no switch for this progress bar.
            super().build_all_requests(**options)


def load(name: str, folder: Path | None) -> Any:
    """`folder` contains ``<task>/<split>.jsonl``."""
    index = _manager(FOLDERS.get(name.partition("_")[0], name)).task_index
    with quiet():
        config: dict[str, Any] = {**load_yaml(index[name].yaml_path), "tag": None}
    if folder is None:
        try:
            with quiet():
                return _Task(config=config)
        except Exception as error:  # The libraries below raise errors of every kind.
            raise UserError(
                f"Cannot get the data of {name} from the Hub: {first_line(error)} To use local "
                "files, pass ",
                Argument("benchmarks"),
                f" with a folder that contains {name}/<split>.jsonl.",
            ) from None

    usual = config.get("test_split") or "validation"
    file = _split_file(folder.expanduser() / name, usual)
    rows = _rows(file, name)
    config |= dict.fromkeys(["validation_split", "training_split", "fewshot_split"])
    config["test_split"] = "test"
    if file.stem != usual:
        config["metadata"] = {**config["metadata"], "unusual_split": file.stem}
    try:
        with quiet():
            data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
            task = _Task(config={**config, "custom_dataset": lambda **_: data})
            usable = [_has_an_answer(task, row) for row in task.eval_docs]
    except Exception as error:
        raise UserError(
            f"The rows of {file} are not those of {name}: {type(error).__name__}: "
            f"{first_line(error)}. They need the fields that lm-eval reads from the Hub."
        ) from None
    if not all(usable):
        raise UserError(f"{file}, row {usable.index(False) + 1}, has a label that names no choice.")
    return task


def _has_an_answer(task: Any, row: dict[str, Any]) -> bool:
    """lm-eval would count a row that has none as answered wrongly."""
    text, target = task.doc_to_text(row), task.doc_to_target(row)
    if task.OUTPUT_TYPE != "multiple_choice":
        return True
    label = text if task.multiple_input else target
    choices = task.doc_to_choice(row)
    return label in (range(len(choices)) if isinstance(label, int) else choices)


@contextmanager
def quiet() -> Iterator[None]:
    """Without the libraries' progress bars, and their advice on options that are not the user's."""
    bars = datasets.is_progress_bar_enabled()
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="fuzzywuzzy|jieba")
            yield
    finally:
        logger.setLevel(level)
        if bars:
            datasets.enable_progress_bars()


@cache
def _manager(folder: str) -> Any:
    return TaskManager(
        include_path=Path(lm_eval.tasks.__file__).parent / folder, include_defaults=False
    )


def _split_file(folder: Path, usual: str) -> Path:
    for split in (usual, "test", "validation"):
        if (file := folder / f"{split}.jsonl").is_file():
            if split != usual:
                note(f"{folder} has no {usual} split, which is the usual one. Scoring {file.name}.")
            return file
    raise UserError(
        f"There is no {folder / usual}.jsonl. ",
        Argument("benchmarks"),
        " takes the folder above the tasks'.",
    )


def _rows(file: Path, name: str) -> list[dict[str, Any]]:
    found = list(read_json_lines(file))
    if not found:
        raise UserError(f"{file} has no rows.")
    first = found[0][1]
    for where, row in found:
        if odd := sorted(first.keys() ^ row.keys()):
            raise UserError(
                f"{where} differs from the first row in having a field {odd[0]!r} or not."
            )
        if odd := [key for key in row if (row[key] is None) != (first[key] is None)]:
            raise UserError(f"{where} differs from the first row in {odd[0]!r} being null or not.")
    rows = [row for _, row in found]
    # LongBench's own files call the question `input`.
    renamed = name.startswith("longbench") and "question" not in first and "input" in first
    return [{**row, "question": row["input"]} for row in rows] if renamed else rows
