"""The `nlpkit` program."""

import atexit
import gc
import os
import sys
from typing import TextIO

from nlpkit.cli import main as commands


def main() -> None:
    # Garbage collection while a framework imports, and freeing its modules at exit, would take a
    # third of a short command's time. Hence this threshold, and `os._exit` below.
    gc.set_threshold(200_000)
    try:
        try:
            commands(prog_name="nlpkit")
        finally:
            _flush(sys.stdout)
    except SystemExit as ending:
        if ending.code:
            raise
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` may stop early.
            print(f"Error: Can't write to standard output: {error.strerror}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would flush it again as it exits
        sys.exit(1)
    atexit._run_exitfuncs()
    _flush(sys.stderr)
    os._exit(0)


def _flush(stream: TextIO | None) -> None:
    if stream:  # it is None if it was closed before the program began
        stream.flush()


if __name__ == "__main__":
    main()
