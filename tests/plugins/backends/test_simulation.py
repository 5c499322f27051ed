"""The simulated GPU shows the mistakes that a real one would."""

import numpy as np
import pytest
from simulated import simulated_gpu, watching


def test_uploads_and_reads_are_counted(backend_name):
    ops = simulated_gpu(backend_name)
    with watching(ops) as watch:
        x = ops.tensor(np.arange(4.0))
        later = ops.read_later(x * 2)
        assert (watch.uploads, watch.reads) == (1, 0)
        ops.framework.to_tensor([1]) if backend_name == "paddle" else x[np.arange(2)]
        assert ops.numpy(x)[3] == x.tolist()[3] == x.max().item() == 3 and x.sum() > 0
        x.nonzero()
        assert later()[3] == 6
    assert (watch.uploads, watch.reads, watch.late_reads) == (2, 5, 1)


def test_operations_are_counted_but_views_are_not():
    ops = simulated_gpu("torch")
    x = ops.tensor(np.ones((2, 2), "f4"))
    with watching(ops) as watch:
        x[:, 0] = 3
        (x.T[:1].reshape(-1) + 1).sum()
    assert (watch.names, watch.uploads) == (["fill_", "add", "sum"], 0)


def test_a_replay_runs_no_python_and_knows_only_addresses():
    ops = simulated_gpu("torch")
    first = ops.tensor(np.ones(2, "f4"))
    held = {"x": first, "factor": 2}

    def step():
        held["x"].copy_(held["x"] * held["factor"])
        held["x"][1] = 0

    replay = ops.record(step)
    assert first.tolist() == [1, 1]
    held |= {"x": first.clone(), "factor": 5}
    with watching(ops) as watch:
        replay(), replay()
    assert (first.tolist(), held["x"].tolist(), watch.operations) == ([4, 0], [1, 1], 2)
    del first
    with pytest.raises(AssertionError, match="freed"):
        replay()


def test_a_capture_neither_reads_nor_uploads():
    ops = simulated_gpu("torch")
    x = ops.tensor(np.ones(2, "f4"))
    with pytest.raises(AssertionError, match="read"):
        ops.record(lambda: x[x > 0])
    with pytest.raises(AssertionError, match="upload"):
        ops.record(lambda: x.add_(ops.tensor(np.ones(2, "f4"))))


def test_a_pools_recordings_overwrite_each_other():
    ops = simulated_gpu("torch")
    x, kept, pool = ops.tensor(np.ones(2, "f4")), [], ops.recording_pool()
    forward = ops.record(lambda: kept.append(x + 1), pool)
    backward = ops.record(lambda: x.copy_(kept.pop()), pool)
    other = ops.record(lambda: x + 5, pool)
    forward(), backward()
    assert x.tolist() == [2, 2]
    forward(), other(), backward()
    assert x.isnan().all()
