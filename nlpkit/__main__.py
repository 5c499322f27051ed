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
    _open_closed_streams()
    try:
        try:
            commands(prog_name="nlpkit")
        finally:
            sys.stdout.flush()
    except SystemExit as ending:
        if ending.code:
            raise
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # then its reader has merely had enough
            print(f"Error: Can't write to standard output: {error.strerror}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would flush it again as it exits
        sys.exit(1)
    atexit._run_exitfuncs()
    sys.stderr.flush()
    os._exit(0)


def _open_closed_streams() -> None:
    """Otherwise the next file to be opened would take a standard stream's place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115


if __name__ == "__main__":
    main()
