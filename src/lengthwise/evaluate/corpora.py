"""The texts that a model is scored on, by name."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lengthwise.data import DataSettings
from lengthwise.data.text.corpus import prepare_scored
from lengthwise.data.text.documents import TextFiles, Texts
from lengthwise.data.text.fields import Reading
from lengthwise.data.text.finding import expand
from lengthwise.data.text.shards import Shards
from lengthwise.data.text.tokenizer import Encoder, has_tokenizer, load_tokenizer
from lengthwise.errors import UserError
from lengthwise.evaluate import subject
from lengthwise.evaluate.evaluator import Request
from lengthwise.evaluate.lm_eval import suites
from lengthwise.evaluate.options import EvalOptions
from lengthwise.files import PathLike, absolute, path_list
from lengthwise.models import LengthwiseForCausalLM

Corpora = PathLike | Iterable[PathLike] | Mapping[str, PathLike]


def request(
    model: Any,
    source: str,
    data: DataSettings | None,
    given: Corpora,
    benchmarks: PathLike | None,
    options: EvalOptions,
) -> Request:
    """A saved model with its tokenizer and the caller's texts. `data` is what it learnt from."""
    paths, local = _named(given), None if benchmarks is None else Path(benchmarks)
    ours = isinstance(model, LengthwiseForCausalLM)
    trained = model.config.training_length if ours else None
    found = Request(model, None, data, trained, benchmarks=local, options=options)
    if data is None or data.reads_text or has_tokenizer(source):
        found.tokenizer = load_tokenizer(source)
        subject.check_vocabulary(model, found.reader.encoder.vocab_size)
        found.corpora = _tokenised(paths, found.reader.encoder, options, local)
    elif paths or local:
        dropped = "`data`" if paths else "`benchmarks`"
        raise UserError(
            f"This model knows the generated task {data.task}, not text: drop {dropped}."
        )
    return found


def _named(data: Corpora) -> dict[str, Path]:
    if isinstance(data, Mapping):
        return {name: Path(path) for name, path in data.items()}
    corpora = {}
    for entry in path_list(data):
        name, equals, path = entry.partition("=")
        if not equals or any(match.exists() for match in expand(Path(entry).expanduser())):
            name, path = Path(absolute(entry)).name, entry
        if name in corpora:
            raise UserError(f"Two corpora are called {name!r}. Name them: `data` NAME=PATH.")
        corpora[name] = Path(path)
    return corpora


def _tokenised(
    corpora: Mapping[str, Path], encoder: Encoder, options: EvalOptions, benchmarks: Path | None
) -> dict[str, Shards]:
    """The name of a LongBench task stands for its documents."""

    def shards(path: Path) -> Shards:
        text: TextFiles | Texts
        if str(path) in suites.LONGBENCH and not path.exists():
            rows = suites.load(str(path), benchmarks).eval_docs
            text = Texts(list(dict.fromkeys(row["context"] for row in rows)))
        else:
            text = TextFiles.find([path], Reading(options.column, options.encoding, ""))
        return prepare_scored(text, encoder)

    return {name: shards(path) for name, path in corpora.items()}
