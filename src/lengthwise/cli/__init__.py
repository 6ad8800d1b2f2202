"""The command line: parse, call a job, print."""

import gc
import signal
import sys

from lengthwise.cli.commands import app
from lengthwise.errors import StudyError, UserError
from lengthwise.jobs.flags import in_flags

COLLECT_AFTER = 50_000  # new objects


def main() -> None:
    """Exits with 2 for a mistake in the request, with 1 for other failures, and 130 if stopped."""
    # Importing torch makes millions of lasting objects, which the collector would visit many times.
    gc.set_threshold(COLLECT_AFTER)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="lengthwise")
    except (UserError, StudyError, OSError) as error:
        print(f"Error: {in_flags(str(error))}", file=sys.stderr)
        mistakes = (
            UserError,
            FileNotFoundError,
            FileExistsError,
            NotADirectoryError,
            PermissionError,
        )
        sys.exit(2 if isinstance(error, mistakes) else 1)
