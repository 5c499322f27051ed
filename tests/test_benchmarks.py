"""The benchmarks' harness. What it measures is not judged here."""

import subprocess
import sys
import time

import pytest
from support import TESTS

BENCHMARKS = TESTS.parent / "benchmarks"


def test_a_gpus_races_run_with_no_models_data_or_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--rehearse", "--no-tests", "--repeats", "1", "--only", "nlpkit, replay=true"]
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "run.py", *flags], text=True)
    races = [race.splitlines() for race in printed.split("\n\n")[1:-1]]
    titles = [title.split()[0] for title, *_ in races]
    assert titles == ["Train", "Embed", "t5-small,", "t5-small,", "Restore"]
    assert all(float(row.split()[2]) > 0 for _, _, row in races)


@pytest.mark.parametrize(
    ("code", "failure"),
    [("import time; time.sleep(600)", "ran out of time"), ("import absent_peer", "absent_peer")],
)
def test_a_peer_that_is_slow_or_absent_is_left_out(code, failure, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from processes import Contender

    (tmp_path / "peer.py").write_text(code)
    case = {"scratch": tmp_path, "environment": {"PYTHONPATH": str(tmp_path)}}
    peer = Contender("peer", "peer.prepare", case)
    peer.await_ready(time.monotonic() + (0.5 if "sleep" in code else 60))
    peer.take_turn(time.monotonic() + 60)
    assert (failure in peer.failure, peer.rates) == (True, [])
    assert peer.process.returncode is not None
