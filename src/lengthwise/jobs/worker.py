"""A study's worker. It imports once, and then trains one run after another.

Each line of its input names a run's folder, and it answers each with a byte once the run is done.
A run that fails ends it. When its input closes, as when the study is killed, it saves and stops.
"""

import json
import os
import signal
import sys
import threading
from queue import SimpleQueue

from lengthwise.errors import UserError
from lengthwise.runs.folder import RunFolder


def serve() -> None:
    folders: SimpleQueue[RunFolder | None] = SimpleQueue()
    answers = os.dup(1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_listen, args=(folders,), daemon=True).start()
    while folder := folders.get():
        with folder.log.open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        from lengthwise.jobs.training import train  # Here, so that a failure reaches the log.

        train(folder.recipe, out=folder.path)
        os.write(answers, b".")


def _listen(folders: SimpleQueue[RunFolder | None]) -> None:
    # Unbuffered, or Python could not shut down while this thread waits.
    for line in os.fdopen(os.dup(0), "rb", buffering=0):
        folders.put(RunFolder(json.loads(line)))
    os.kill(os.getpid(), signal.SIGTERM)
    folders.put(None)  # Some systems give the signal to this thread, which wakes no other.


if __name__ == "__main__":
    try:
        serve()
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
