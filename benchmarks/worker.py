"""One contender: prepare it, then time a turn for each line of standard input."""

import json
import os
import pickle
import pkgutil
import resource
import sys
import time
from pathlib import Path

reports = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # libraries print
files = Path(sys.argv[2])
case = pickle.loads((files / "case").read_bytes())
turn, precision = pkgutil.resolve_name(sys.argv[1])(case)
turn(warming=True)
print("{}", file=reports)
for n, _ in enumerate(sys.stdin):
    started = time.perf_counter()
    outputs = turn(warming=False)
    seconds = time.perf_counter() - started
    if not n:
        (files / "outputs").write_bytes(pickle.dumps(outputs))
    status = Path("/proc/self/status").read_text()
    own = int(status.partition("VmHWM:")[2].split()[0])
    megabytes = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss if "command" in case else own
    ) / 1000
    if case["device"] == "gpu" and "torch" in sys.modules:
        megabytes = sys.modules["torch"].cuda.max_memory_allocated() / 1e6
    print(
        json.dumps({"seconds": seconds, "megabytes": megabytes, "precision": precision}),
        file=reports,
    )
