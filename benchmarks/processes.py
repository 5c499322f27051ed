"""The processes of a race, each of which is stopped if it runs past its deadline."""

import json
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from nlpkit.helpers.cores import thread_count


def seconds_until(deadline):
    return None if deadline == math.inf else max(0, deadline - time.monotonic())


class Process:
    """It has a group of its own, so that stopping it stops a compiler's workers too."""

    def __init__(self, command, scratch, **options):
        self.files = Path(tempfile.mkdtemp(dir=scratch))
        with (self.files / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "text": True, "process_group": 0} | options
            self.process = subprocess.Popen(command, **options)

    @property
    def log(self):
        return (self.files / "log").read_text().strip()

    def succeeds_by(self, deadline):
        """One that is late is interrupted, so that it can say how far it got."""
        for allowed in (seconds_until(deadline), 5):
            with suppress(subprocess.TimeoutExpired):
                return self.process.wait(allowed) == 0
            self.process.send_signal(signal.SIGINT)
        self.stop()
        return False

    def stop(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Contender(Process):
    """It prepares at once, and sleeps between its turns."""

    def __init__(self, name, function, case):
        self.name, self.rates, self.failure, self.report = name, [], None, None
        self._case = Path(tempfile.mkdtemp(dir=case["scratch"])) / "case"
        self._case.write_bytes(pickle.dumps(case))
        is_paddlenlp = function.startswith("peers.paddlenlp")
        python = is_paddlenlp and os.environ.get("NLPKIT_PADDLENLP_PYTHON")
        worker = Path(__file__).with_name("worker.py")
        super().__init__(
            [python or sys.executable, worker, function, self._case],
            case["scratch"],
            env=os.environ | {"OMP_NUM_THREADS": str(thread_count())} | case.get("environment", {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def _listen(self, deadline):
        if not select.select([self.process.stdout], [], [], seconds_until(deadline))[0]:
            self.failure = "it ran out of time"
        elif line := self.process.stdout.readline():
            self.report = json.loads(line)
            return True
        else:
            self.failure = self.log.rpartition("\n")[2] or "it was killed"
        self.stop()
        return False

    def await_ready(self, deadline):
        if not self.report and not self.failure:
            self._listen(deadline)

    def take_turn(self, deadline):
        """A further turn is taken only if there is time for it."""
        if self.failure or time.monotonic() + 2 * self.report.get("seconds", -math.inf) > deadline:
            return
        time.sleep(0.3)  # for the last one's threads to stop spinning
        print(file=self.process.stdin, flush=True)
        if self._listen(deadline):
            self.rates.append(self.report["rate"])

    @property
    def rate(self):
        return median(self.rates)

    @property
    def outputs(self):
        return pickle.loads(self._case.with_name("outputs").read_bytes())
