"""The keyboard's side of a chat."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from lengthwise.errors import UserError
from lengthwise.progress import note

PROMPT = "> "
BYTE_ORDER_MARK = "\ufeff"


def typed_lines() -> Iterator[str]:
    """The lines of standard input that are not blank. A terminal shows a prompt for each."""
    if sys.stdin.isatty():
        with suppress(ImportError):  # It gives `input` line editing. Windows has none.
            import_module("readline")
        note("Type a question on each line. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            line = _next_line().removeprefix(BYTE_ORDER_MARK)
        except EOFError:
            if sys.stdin.isatty():
                note()
            return
        except UnicodeDecodeError as error:
            raise UserError(f"Standard input is not valid {error.encoding}.") from None
        if line.strip():
            yield line


def _next_line() -> str:
    if not sys.stdin.isatty():
        return input()
    if sys.stdout.isatty():
        return input(PROMPT)
    print(PROMPT, end="", file=sys.stderr, flush=True)  # The output contains the replies alone.
    return input()


@contextmanager
def catching_ctrl_c(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether Ctrl-C was pressed. A second press interrupts as usual."""
    pressed = threading.Event()
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield pressed.is_set
        return

    def on_ctrl_c(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    usual = signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, usual)
