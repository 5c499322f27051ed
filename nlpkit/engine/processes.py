"""Run one job in several processes, or notice that a launcher such as torchrun already does."""

import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import writing
from nlpkit.engine.interruption import Interrupted, Signals
from nlpkit.helpers.cores import thread_count

_LAUNCHERS = {
    "paddle": ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK"),
    None: ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
}
_SECONDS_TO_FOLLOW_A_FAILURE = 5


@dataclass(frozen=True)
class Place:
    """This process's position among those of a job."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    backend: str | None = None
    """The backend that the launcher belongs to."""


def place() -> Place:
    found = os.environ
    for backend, (rank, world, local) in _LAUNCHERS.items():
        if rank in found and int(found.get(world, 1)) > 1:
            return Place(int(found[rank]), int(found[world]), int(found.get(local, 0)), backend)
    return Place()


def launch(
    count: int,
    job: Callable[..., Any],
    arguments: dict[str, Any],
    on_step: Callable[[Any], None] | None = None,
    shares_stdin: bool = False,
) -> Any:
    """Call `job` in `count` processes on this machine, and return the first one's result."""
    if sys.platform == "win32":  # It has no signal to pass on, nor a way to pass a pipe.
        raise NlpkitError("On Windows, nlpkit can't start several processes. Leave out --devices.")
    with ExitStack() as stack:
        with writing(Path(tempfile.gettempdir())):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (scratch / "job").write_bytes(pickle.dumps((job, arguments, on_step is not None)))
            with (scratch / "stdin").open("wb") as copy:
                if shares_stdin:
                    shutil.copyfileobj(sys.stdin.buffer, copy)
        events, sending = os.pipe()
        environment = _environment(count, scratch)
        workers = []
        for rank in range(count):
            workers.append(
                subprocess.Popen(
                    # -P, or a file in the working directory could stand in for a module.
                    [sys.executable, "-Pm", __name__, scratch, str(sending), str(os.getpid())],
                    env=environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                    stdin=stack.enter_context((scratch / "stdin").open("rb")),
                    stdout=subprocess.DEVNULL if rank else None,
                    pass_fds=[] if rank else [sending],
                    start_new_session=True,  # Each gets a Ctrl-C only once, from this process.
                )
            )
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        os.close(sending)
        relay = threading.Thread(target=_relay, args=(os.fdopen(events, "rb"), on_step))
        relay.start()
        first_to_fail = _supervise(workers)
        relay.join()
        outcomes = [scratch / f"outcome{rank}" for rank in range(count)]
        if first_to_fail is not None and not outcomes[first_to_fail].exists():
            raise NlpkitError(
                f"Process {first_to_fail} of {count} died (status "
                f"{workers[first_to_fail].returncode}), so all have stopped. If memory ran out, "
                "use fewer --devices. The same command resumes from the last checkpoint."
            )
        outcome = pickle.loads(outcomes[first_to_fail or 0].read_bytes())
        if isinstance(outcome, Interrupted) and outcomes[0].exists():
            first = pickle.loads(outcomes[0].read_bytes())
            outcome = first if isinstance(first, Interrupted) else outcome
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def _environment(count: int, scratch: Path) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, thread_count() // count)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    ours = {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "NLPKIT_MEETING_FILE": str(scratch / "meeting"),
        "PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in sys.path),
    }
    return {**defaults, **os.environ, **ours}


def _supervise(workers: list["subprocess.Popen[bytes]"]) -> int | None:
    """Wait for the workers, and return the first rank that failed. Any that hang are killed."""
    failed, deadline = None, float("inf")
    with Signals() as signals, signals.held():
        passed_on = False
        while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
            if signals.received and not passed_on:
                passed_on = True
                for worker in workers:
                    worker.send_signal(signals.received)
            if failed is None and (failed := _worst(workers)) is not None and not passed_on:
                deadline = time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE
            time.sleep(0.02)
    failed = _worst(workers) if failed is None else failed
    for worker in workers:
        worker.kill()
        worker.wait()
    return failed


def _worst(workers: list["subprocess.Popen[bytes]"]) -> int | None:
    """The rank of a failed worker. One that was killed comes before one that raised an error."""
    ended = [(code, rank) for rank, worker in enumerate(workers) if (code := worker.poll())]
    return min(ended)[1] if ended else None


def _relay(events: IO[bytes], on_step: Callable[[Any], None] | None) -> None:
    with events:
        while True:
            try:
                event = pickle.load(events)
            except (EOFError, pickle.UnpicklingError):
                return
            if isinstance(event, tuple):
                logging.getLogger("nlpkit").log(*event)
            elif on_step:
                on_step(event)


def _work(scratch: Path, sending: int, parent: int) -> int:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    def send(event: Any) -> None:
        if not place().rank:
            os.write(sending, pickle.dumps(event))

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send((record.levelno, "%s", record.getMessage()))

    threading.Thread(target=follow_parent, daemon=True).start()
    logger = logging.getLogger("nlpkit")
    logger.handlers, logger.propagate = [Forwarder()], False
    logger.setLevel(logging.INFO)
    job, arguments, reports_steps = pickle.loads((scratch / "job").read_bytes())
    try:
        with Signals():
            outcome = job(**arguments, **({"on_step": send} if reports_steps else {}))
    except (NlpkitError, Interrupted, BrokenPipeError) as error:
        outcome = error
    except Exception as error:
        outcome = RuntimeError(repr(error))
        outcome.add_note(traceback.format_exc())
    (scratch / f"outcome{place().rank}").write_bytes(pickle.dumps(outcome))
    return int(isinstance(outcome, BaseException))


if __name__ == "__main__":
    _status = _work(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    sys.stdout.flush()
    os._exit(_status)  # a framework's own shutdown may wait for a process that has died
