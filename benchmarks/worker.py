"""One contender: prepare it, then time a turn for each line of standard input."""

import gc
import json
import os
import pickle
import pkgutil
import resource
import sys
import time
from pathlib import Path

FRAMEWORKS = ("ctranslate2", "openvino", "onnxruntime", "paddle", "torch")


def timed(warming):
    started = time.perf_counter()
    outputs = turn(warming=warming)
    if on_gpu and framework:
        module = sys.modules[framework]
        (module.cuda if framework == "torch" else module.device).synchronize()
    return outputs, time.perf_counter() - started


def megabytes():
    if on_gpu and framework:
        module = sys.modules[framework]
        return (module if framework == "torch" else module.device).cuda.max_memory_allocated() / 1e6
    if "command" in case:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    status = Path(f"/proc/{getattr(turn, 'pid', 'self')}/status").read_text()  # a server's, or ours
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


began = time.perf_counter()
reports = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # libraries print
path = Path(sys.argv[2])
case = pickle.loads(path.read_bytes())
turn, precision = pkgutil.resolve_name(sys.argv[1])(case)
framework = next((name for name in FRAMEWORKS if name in sys.modules), None)
on_gpu = case["device"] == "gpu"
timed(warming=True)
report = {"precision": precision, "framework": framework, "first": time.perf_counter() - began}
for _ in range(case.get("rehearsals", 0)):  # in which every shape is compiled, then recorded
    timed(warming=False)
gc.collect()  # or the collection that the imports have brought on would fall in a turn
print(json.dumps(report), file=reports)
for n, _ in enumerate(sys.stdin):
    outputs, seconds = timed(warming=False)
    if not n:
        path.with_name("outputs").write_bytes(pickle.dumps(outputs))
    items = getattr(turn, "items", None) or case.get("items") or len(case["texts"])
    report |= {"seconds": seconds, "rate": items / seconds, "megabytes": megabytes()}
    print(json.dumps(report), file=reports)
