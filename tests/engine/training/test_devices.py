"""Several processes give what one gives."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import demo_rows, in_new_process, invoke, make_task, tiny_for

import nlpkit
from nlpkit import NlpkitError

EXACT = {"precision": "fp32", "dropout": 0, "lr": 2e-3}


def losses(folder):
    records = map(json.loads, (Path(folder) / "log.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("ernie-gen", {"noise": 0.2, "max_target_length": 12}),
        ("sentence-transformer", {"eval_steps": 1}),
        ("sentence-transformer", {"accumulate": 8, "max_length": 8}),
        ("ernie-pretrain", {"max_steps": 8}),
    ],
)
def test_two_processes_reach_the_loss_of_one(
    task, settings, backend_name, device, backend, tmp_path
):
    if device == "gpu" and len(backend.describe()["gpus"]) < 2:
        pytest.skip("NCCL needs a GPU for each process")
    rows = demo_rows(task, 29)
    # The last batch of each epoch has one example, so one process has none.
    data = rows[:17], rows[17:24], rows[24:]
    settings |= EXACT | {"backend": backend_name, "device": device, "epochs": 2, "batch_size": 8}
    settings["backbone"] = tiny_for(tmp_path / "base", "bert", rows)
    steps = []
    one = nlpkit.run(task, *data, out=tmp_path / "one", **settings | {"accumulate": 1})
    two = nlpkit.run(task, *data, out=tmp_path / "two", devices=2, on_step=steps.append, **settings)
    assert (two.devices, len(steps), two.dev.rows) == (2, one.steps, one.dev.rows)
    assert losses(two.path) == pytest.approx(losses(one.path), abs=1e-3)
    assert two.metrics == pytest.approx(one.metrics, abs=1e-3)
    assert two.test.metrics == pytest.approx(one.test.metrics, abs=1e-3)


def test_predict_and_embed_keep_the_order(backend_name, copiers, copy_rows, tmp_path):
    texts = [text for text, _ in copy_rows[:9]]
    (tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    flags = ["--input", tmp_path / "in.txt", "--backend", backend_name, "--precision", "fp32"]
    model = nlpkit.load(copiers["unilm-sms"], precision="fp32")
    done = in_new_process("predict", model.folder, *flags, "--devices", 2)
    assert done.stdout.splitlines() == model.predict(texts)
    invoke("embed", model.folder, *flags, "--devices", 2, "--output", tmp_path / "v.npy")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), model.embed(texts), atol=1e-4)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_one_run_spans_two_launcher_nodes(backend_name, tiny_bert, tmp_path):
    port = free_port()
    job = ["run", "classify", "--backbone", tiny_bert, "--max-steps", 5, "--precision", "fp32"]
    job += ["--set", "dropout=0", "--backend", backend_name]

    def node(rank):
        launcher = {
            "torch": f"torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 "
            f"--master-port {port}",
            "paddle": f"paddle.distributed.launch --nnodes 2 --rank {rank} --nproc_per_node 1 "
            f"--master 127.0.0.1:{port} --host 127.0.0.1",
        }
        # Each node has a folder of its own, as on two machines.
        (folder := tmp_path / f"node{rank}").mkdir()
        (folder / "job.py").write_text("from nlpkit.cli import main\nmain()\n")
        command = [
            sys.executable,
            "-m",
            *launcher[backend_name].split(),
            "job.py",
            *job,
            "--out",
            "run",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(list(map(str, command)), cwd=folder, env=environment)

    nodes = [node(0), node(1)]
    try:
        assert [own.wait(120) for own in nodes] == [0, 0]
    finally:
        for own in nodes:
            own.terminate()
    [written] = tmp_path.glob("node*/run")
    invoke(*job, "--out", tmp_path / "one")
    assert json.loads((written / "metrics.json").read_text())["devices"] == 2
    assert losses(written) == pytest.approx(losses(tmp_path / "one"), abs=1e-3)


def workers():
    lists = Path(f"/proc/{os.getpid()}/task").glob("*/children")
    children = (int(pid) for path in lists for pid in path.read_text().split())
    return [p for p in children if b"engine.processes" in Path(f"/proc/{p}/cmdline").read_bytes()]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_when_one_process_dies_all_stop_and_the_run_resumes(backend_name, tiny_bert, tmp_path):
    def kill_one(progress):
        if progress.step == 5:
            os.kill(max(workers()), signal.SIGKILL)

    settings = {"backbone": tiny_bert, "backend": backend_name, "out": tmp_path, "save_steps": 2}
    with pytest.raises(NlpkitError, match="Process 1 of 2 died"):
        nlpkit.run("classify", devices=2, max_steps=60, on_step=kill_one, **settings)
    assert not workers()
    assert nlpkit.run("classify", devices=2, max_steps=60, **settings).resumed_from >= 4


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_recomputing_gives_the_same_gradients(model_type, backend, tmp_path):
    rows = [("加微信领红包", "加微信"), ("你好", "你好学习")]
    backbone = tiny_for(tmp_path, model_type, rows)

    def gradients(dropout, recompute, nudge=0.0):
        backend.settings.recompute = recompute
        task = make_task("pegasus", backbone, backend, dropout=dropout, rows=rows)
        name = next(name for name in task.backbone.parameters if name.endswith("0.contract.weight"))
        weight = task.backbone.parameters[name]
        backend.assign(weight, backend.numpy(weight) * (1 + nudge))
        with backend.training(3):
            (loss := task.loss(task.encode(rows))).backward()
        found = {key: backend.numpy(value.grad) for key, value in task.backbone.parameters.items()}
        return found, backend.numpy(loss).item(), (found[name] * backend.numpy(weight)).sum()

    kept, again = gradients(0.0, False)[0], gradients(0.0, True)[0]
    for name in kept:
        np.testing.assert_allclose(again[name], kept[name], rtol=1e-5, atol=1e-5, err_msg=name)
    # With dropout, the gradient is right only if both passes drop the same units.
    slope = (gradients(0.3, True, 0.01)[1] - gradients(0.3, True, -0.01)[1]) / 0.02
    assert gradients(0.3, True)[2] == pytest.approx(slope, abs=0.01)
