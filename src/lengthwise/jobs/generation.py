"""``lengthwise generate`` and ``lengthwise chat``."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from lengthwise.config.settings import validate
from lengthwise.errors import Argument, UserError
from lengthwise.extensions import import_files
from lengthwise.files import PathLike, path_list, require_unicode
from lengthwise.generation.continuing import Sampling, continue_text, read_context
from lengthwise.generation.conversation import open_conversation
from lengthwise.generation.loading import Options
from lengthwise.generation.state_file import StateFile
from lengthwise.generation.terminal import catching_ctrl_c, typed_lines
from lengthwise.jobs.arguments import requires_unicode
from lengthwise.models.saved import locate
from lengthwise.progress import note


@requires_unicode
def generate(
    model: PathLike,
    prompt: str = "",
    *,
    prompt_file: PathLike | None = None,
    chat: bool = False,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float | None = None,
    seed: int | None = None,
    changes: dict[str, Any] | None = None,
    stream: Callable[[str], object] | None = None,
    imports: PathLike | Iterable[PathLike] = (),
) -> str:
    """Continue a prompt, and return it with the new text.

    Args:
        prompt: A special token that it spells, such as a chat template's, is read as that token.
        prompt_file: Text to read before `prompt`, or "-" for standard input. It is not returned,
            and all of it is read as text.
        chat: Ask one question through the model's chat template, and return the reply alone. The
            file and the prompt are then the user's message, and all of it is read as text.
        temperature: 0 always takes the likeliest token, and then refuses `top_p` and `seed`.
        top_p: Defaults to 0.95.
        changes: Test-time changes, as for `evaluate`.
        stream: Called with the prompt, and then with each word as it is made.
        imports: Python files that register mixers and tasks of your own.
    """
    sampling = _sampling(max_new_tokens, temperature, top_p, seed)
    options = _options(changes, prompt_file, "a prompt's file")
    import_files(path_list(imports))
    context = "" if prompt_file is None else read_context(prompt_file, options.encoding)
    source = locate(os.fspath(model))
    if not chat:
        return continue_text(source, context, prompt, sampling, options, stream)
    if not (context.strip() or prompt.strip()):
        raise UserError(Argument("chat"), " needs a question. Give it as ", Argument("prompt"), ".")
    with open_conversation(source, sampling, options, imported=False) as conversation:
        if context.strip():
            conversation.read(context)
        return conversation.ask(prompt, stream)


@requires_unicode
def chat(
    model: PathLike,
    questions: str | Iterable[str] | None = None,
    *,
    document: PathLike | None = None,
    state: PathLike | None = None,
    max_new_tokens: int = 500,
    temperature: float = 0.8,
    top_p: float | None = None,
    seed: int | None = None,
    changes: dict[str, Any] | None = None,
    stream: Callable[[str], object] | None = None,
    imports: PathLike | Iterable[PathLike] = (),
) -> list[str]:
    """Chat through the model's chat template, and return the replies.

    The keywords that are not listed here are those of `generate`.

    Args:
        questions: One for each turn. By default, the lines of standard input.
        document: A text file, which begins the next message unless the conversation has it already.
        state: A file to continue from, if it exists. It is saved after the document and each reply.
        stream: Called with each word as it is made, and with a newline after each reply.
    """
    sampling = _sampling(max_new_tokens, temperature, top_p, seed)
    options = _options(changes, document, "a document")
    import_files(path_list(imports))
    text = None if document is None else _read_document(document, options, questions is None)
    source = locate(os.fspath(model))
    file = None if state is None else StateFile(state)
    at_keyboard = questions is None and sys.stdin.isatty()
    if questions is None:
        questions = typed_lines()

    replies = []
    with open_conversation(source, sampling, options, imported=True) as conversation:
        if file is not None:
            file.resume(conversation)
        if conversation.cache is None:
            note("This model cannot be imported, so each turn prefills the whole conversation.")
        if text is not None and conversation.has_read(text):
            note(f"This conversation has read {document} already.")
        elif text is not None:
            conversation.read(text)
            if file is not None:
                file.save(conversation)
        for question in [questions] if isinstance(questions, str) else questions:
            if not require_unicode(question).strip():
                raise UserError("A question is empty.")
            with catching_ctrl_c(at_keyboard) as interrupted:
                replies.append(conversation.ask(question, stream, interrupted))
                if stream is not None:
                    stream("\n")
                if file is not None:
                    file.save(conversation)
    return replies


def _sampling(most: int, temperature: float, top_p: float | None, seed: int | None) -> Sampling:
    given = {"max_new_tokens": most, "temperature": temperature, "top_p": top_p, "seed": seed}
    return validate(Sampling, given)


def _options(changes: dict[str, Any] | None, file: PathLike | None, what: str) -> Options:
    options = validate(Options, changes or {})
    if options.column is not None:
        raise UserError(f"column has no effect: {what} is read whole, as plain text.")
    if options.encoding is not None and file is None:
        raise UserError(f"encoding has no effect without {what} to read.")
    return options


def _read_document(document: PathLike, options: Options, input_is_taken: bool) -> str:
    if os.fspath(document) == "-" and input_is_taken:
        raise UserError(Argument("document"), " must be a file: standard input has the questions.")
    text = read_context(document, options.encoding)
    if not text.strip():
        raise UserError(f"{document} has no text.")
    return text
