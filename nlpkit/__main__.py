"""The `nlpkit` program."""

import atexit
import gc
import os
import sys

from nlpkit.cli import main as commands


def main() -> None:
    # Collecting among a framework's modules as they load, and freeing them at exit, takes a third
    # of a short command's time.
    gc.set_threshold(200_000)
    try:
        commands(prog_name="nlpkit")
    except SystemExit as ending:
        if ending.code:
            raise
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
