"""A real server, over loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from servers import models_to_serve, serving
from support import CHARACTERS, demo_rows, save_tiny_bert

import nlpkit

HEADERS = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
HALF_SENT = (HEADERS, HEADERS + b'Content-Length: 50\r\n\r\n{"inputs": ')


def random_texts(count, length):
    rng = random.Random(0)
    return ["".join(rng.choices(CHARACTERS, k=length)) for _ in range(count)]


def as_request(body):
    content = json.dumps(body, ensure_ascii=False).encode()
    return HEADERS + b"Content-Length: %d\r\n\r\n" % len(content) + content


@contextmanager
def sending(client, data):
    """Send these bytes to the client's server, and give the stream of its reply."""
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as reply:
            yield reply


def unanswered(client):
    return client.get("/health").json()["unanswered"]


def wait_until_unanswered(client, count):
    for _ in range(3000):
        if unanswered(client) == count:
            return
        time.sleep(0.005)
    pytest.fail(f"The server never had {count} unanswered inputs.")


@pytest.fixture(scope="module")
def models(tmp_path_factory, copiers, tiny_bert):
    return models_to_serve(tmp_path_factory, copiers, tiny_bert)


@pytest.fixture(scope="module")
def client(models):
    with serving(*models.values(), "--set", "max_body=50000") as client:
        yield client


def test_concurrent_clients_get_the_answers_they_would_alone(backend_name, models, copy_rows):
    texts = [text for text, _ in copy_rows[:64]]
    with (
        serving(models["restorer"], "--backend", backend_name) as own,
        ThreadPoolExecutor(32) as pool,
    ):
        answers = pool.map(lambda text: own.post("/predict", json={"inputs": [text]}).json(), texts)
        outputs = [answer["outputs"][0] for answer in answers]
    model = nlpkit.load(models["restorer"], precision="fp32")
    assert outputs == [model.predict(text) for text in texts]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_the_openai_client(encoding, client, models):
    openai = pytest.importorskip("openai")
    theirs = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none")
    answer = theirs.embeddings.create(model="embedder", input=["你好", "公司中标"], **encoding)
    expected = nlpkit.load(models["embedder"], precision="fp32").embed(["你好", "公司中标"])
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-5)
    assert answer.usage.prompt_tokens == 6
    assert {model.id for model in theirs.models.list()} == set(models)
    with pytest.raises(
        openai.NotFoundError, match=r"no model 'absent'.*one of: embedder, matcher, index"
    ):
        theirs.embeddings.create(model="absent", input="你好")


def test_search_health_and_openapi(client):
    [[hit]] = client.post("/search", json={"query": "加微信", "k": 1}).json()["results"]
    assert hit["text"] == "加微信"
    assert client.get("/health").json()["status"] == "ok"
    assert {"/predict", "/search", "/v1/embeddings"} <= client.get("/openapi.json").json()[
        "paths"
    ].keys()


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"inputs": ["a" * 60_000]}, 413, "50,000 bytes"),
        ({"inputs": ["a"] * 257}, 413, "256 inputs"),
        ({"inputs": ["a" * 20_001]}, 413, "20,000 characters"),
        ({"inputs": [["a", "b"]]}, 400, "and has 2 values"),
        ({"inputs": ["\ud83d"]}, 400, "half of a character"),
        ({"inputs": [1]}, 422, "a list of texts or rows, where a row is a list of values or an"),
        ({"inputs": [{"a": "天", "b": "地"}]}, 400, '["disguised"], or be a list of their values'),
        ({"inputs": ["a", "b"], "stream": True}, 400, "has one input, and this has 2"),
        ({"inputs": ["a"], "model": "tagger", "stream": True}, 400, "so it takes no stream"),
        ({"prompt": "a"}, 422, '"inputs": Field required. "prompt": Extra'),
        ({"inputs": ["a"], "model": None}, 400, "restorer, tagger, labeller, matcher, titler"),
        ({"inputs": ["a"], "model": "index"}, 400, "to /search"),
        ({"inputs": ["a"], "model": "embedder"}, 400, "no threshold"),
        ({"inputs": ["a"], "model": "tagger", "n": 2}, 400, "doesn't generate, so it takes no n"),
        ({"inputs": ["a"], "model": "tagger", "seed": 1}, 400, "so it takes no seed"),
        ({"inputs": ["a"], "seed": 1}, 400, "A seed is for samples. To have restorer sample, add"),
        ({"inputs": ["a"], "text": "b"}, 422, '"text": Extra'),
    ],
)
def test_a_bad_request_is_told_why(body, status, message, client):
    content, headers = (
        json.dumps({"model": "restorer"} | body),
        {"Content-Type": "application/json"},
    )
    response = client.post("/predict", content=content, headers=headers)
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize(
    ("path", "content", "status", "message"),
    [
        ("/predict", b"{'inputs': 1}", 422, "double quotes (character 2)"),
        ("/predict", b"[]", 422, "must be a JSON object"),
        ("/predict", '{"inputs": "你好"}'.encode("gbk"), 400, "not UTF-8"),
        ("/embed", b"{}", 404, "POST /duplicates, POST /v1/embeddings, POST /v1/chat"),
        ("/health", b"{}", 405, "GET /health"),
    ],
)
def test_a_bad_body_or_route_is_told_why(path, content, status, message, client):
    response = client.post(path, content=content, headers={"Content-Type": "application/json"})
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)


def test_a_model_answers_to_the_path_that_it_was_served_by(models):
    path = os.path.relpath(models["restorer"])
    with serving(path) as own:
        answer = own.post("/predict", json={"inputs": "你好", "model": path}).json()
    assert answer == {"model": "restorer", "outputs": ["你好"]}


def test_a_body_of_unstated_length_is_limited_too(client):
    parts, headers = (b" " * 9000 for _ in range(9)), {"Content-Type": "application/json"}
    assert client.post("/predict", content=parts, headers=headers).status_code == 413


def test_another_site_cannot_use_a_server_with_no_key(client):
    assert client.get("/v1/models", headers={"Host": "example.test"}).status_code == 403
    assert client.post("/search", content='{"query": "a"}').status_code == 415


def test_a_key_a_full_queue_and_a_shutdown_that_finishes(models):
    limits = "--set", "max_queue=200", "--set", "grace_seconds=600"
    with serving(models["writer"], "--api-key", "secret", *limits) as own:
        assert own.post("/predict", json={"inputs": "你好"}).status_code == 401
        own.headers["Authorization"] = "Bearer secret"
        slow = {"inputs": [f"{n}公司中标" * 9 for n in range(200)], "n": 2}
        with ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(own.post, "/predict", json=slow)
            wait_until_unanswered(own, 200)
            assert own.post("/predict", json={"inputs": "你好"}).status_code == 429
            own.server.send_signal(signal.SIGTERM)
            assert len(accepted.result().json()["outputs"]) == 200
        assert own.server.wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_server_stops_on_a_signal(number, tiny_bert):
    with serving(tiny_bert) as own:
        assert own.get("/health").json() == {"status": "ok", "unanswered": 0}
        own.server.send_signal(number)
        assert own.server.wait(60) == 0


def test_long_requests_let_others_by_and_are_dropped_when_their_clients_leave(models):
    many = {"model": "restorer", "inputs": random_texts(256, 1300), "n": 8}
    one = {"model": "restorer", "inputs": random_texts(1, 20_000), "n": 8}
    with serving(models["restorer"], models["labeller"]) as own:
        for body in (one, many):
            with sending(own, as_request(body)):
                wait_until_unanswered(own, len(body["inputs"]))
                for small in ({"model": "labeller"}, {"model": "restorer", "n": 8}):
                    assert own.post("/predict", json={"inputs": "你好", **small}).status_code == 200
                assert unanswered(own) == len(body["inputs"])
            wait_until_unanswered(own, 0)
        own.server.send_signal(signal.SIGTERM)
        assert own.server.wait(60) == 0


def test_samples_do_not_depend_on_slices_or_on_neighbours(backend_name, models):
    bodies = [
        {"inputs": texts, "n": 3, "seed": 7, "max_tokens": 12}
        for texts in (random_texts(70, 100), random_texts(60, 110), ["你好"], ["公司", "合同"])
    ]
    with (
        serving(models["writer"], "--backend", backend_name) as own,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = list(pool.map(lambda body: own.post("/predict", json=body).json(), bodies))
    settings = {"decoder": "sampling", "n": 3, "seed": 7, "max_target_length": 12}
    model = nlpkit.load(models["writer"], backend=backend_name, precision="fp32", **settings)
    assert [answer["outputs"] for answer in answers] == [model.predict(b["inputs"]) for b in bodies]


@pytest.mark.parametrize(
    ("grace", "signals"), [(0.2, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_a_shutdown_refuses_what_its_grace_period_leaves(grace, signals, models):
    body = {"inputs": random_texts(256, 1300), "n": 8}
    with (
        serving(models["restorer"], "--set", f"grace_seconds={grace}") as own,
        ExitStack() as stack,
    ):
        half_sent = [stack.enter_context(sending(own, data)) for data in HALF_SENT]
        accepted = stack.enter_context(sending(own, as_request(body)))
        wait_until_unanswered(own, 256)
        own.server.send_signal(signals[0])
        replies = [reply.read() for reply in half_sent]
        for number in signals[1:]:
            own.server.send_signal(number)
        for reply in (*replies, accepted.read()):
            assert reply.startswith(b"HTTP/1.1 503") and b"The server is stopping" in reply
        assert own.server.wait(60) == 0


def test_a_shutdown_does_not_wait_for_a_client_that_never_reads(tiny_bert, tmp_path):
    nlpkit.Index(tmp_path / "index", tiny_bert).add([{"text": "合同", "body": "x" * 200_000}])
    request = as_request({"queries": ["合同"] * 256}).replace(b"/predict", b"/search")
    with (
        serving(tmp_path / "index", "--set", "grace_seconds=0") as own,
        sending(own, request) as reply,
    ):
        assert reply.readline().startswith(b"HTTP/1.1 200")
        own.server.send_signal(signal.SIGTERM)
        assert own.server.wait(60) == 0


def test_a_request_has_a_time_to_arrive_in_and_an_answer_has_none(models):
    slow = as_request({"inputs": random_texts(256, 1300), "n": 8})
    with serving(models["restorer"], "--set", "read_seconds=1") as own, ExitStack() as stack:
        stack.enter_context(sending(own, slow))
        wait_until_unanswered(own, 256)
        whole = as_request({"inputs": "你好"})
        beginnings = (b"", b"\r\n", *HALF_SENT, whole + HALF_SENT[1])
        for reply in [stack.enter_context(sending(own, data)) for data in beginnings]:
            head, body = reply.read().rpartition(b"HTTP/1.1 ")[2].split(b"\r\n\r\n")
            assert (
                head.startswith(b"408") and "within 1 sec" in json.loads(body)["error"]["message"]
            )
        assert unanswered(own) == 256


def test_a_request_keeps_the_servers_seed_unless_it_gives_one(models):
    def outputs(**body):
        return own.post("/predict", json={"inputs": ["公司中标"], **body}).json()["outputs"]

    sampling = {"decoder": "sampling", "temperature": 5, "max_target_length": 8}
    settings = [f"--set={key}={value}" for key, value in (sampling | {"seed": 5}).items()]
    with serving(models["writer"], *settings) as own:
        answers = [outputs(n=2), outputs(seed=6), outputs()]
    model = nlpkit.load(models["writer"], precision="fp32", **sampling)
    expected = [{"n": 2, "seed": 5}, {"seed": 6}, {"seed": 5}]
    assert answers == [model.varied(**changes).predict(["公司中标"]) for changes in expected]
    assert answers[1] != answers[2]


def test_replies_say_how_much_was_read_only_where_an_input_was_cut(client, models):
    openai = pytest.importorskip("openai")
    texts = ["你好", "学习" * 200]
    most = 158  # The backbone has 160 positions, two of them for special tokens.
    theirs = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none")
    short, long = theirs.embeddings.create(model="embedder", input=texts).data
    assert (short.model_extra, long.model_extra) == ({}, {"characters_read": most})
    assert client.post("/search", json={"queries": texts}).json()["characters_read"] == [None, most]
    assert client.post("/search", json={"queries": "你好"}).json().keys() == {"model", "results"}

    def summaries(inputs, **more):
        return client.post("/predict", json={"model": "titler", "inputs": inputs, **more}).json()

    reply = summaries(texts)
    whole, read = reply["characters_read"]
    assert whole is None and 0 < read < most
    assert summaries(texts[1][:read]) == {"model": "titler", "outputs": reply["outputs"][1:]}
    assert summaries(texts[1][: read + 1])["characters_read"] == [read]
    assert summaries(texts, max_tokens=1024)["characters_read"] == [None, read]


def test_added_rows_are_found_and_a_replaced_model_is_never_mixed_in(models, tiny_bert, tmp_path):
    def search():
        return own.post("/search", json={"query": "领红包"}).json()

    def label():
        return own.post("/predict", json={"inputs": "领红包"}).json()

    index, run = tmp_path / "index", shutil.copytree(models["labeller"], tmp_path / "run")
    nlpkit.Index(index, tiny_bert).add(["公司中标"])
    with serving(index, run) as own:
        assert [hit["text"] for hit in search()["results"][0]] == ["公司中标"]
        nlpkit.Index(index).add(["领红包"])
        assert [hit["text"] for hit in search()["results"][0]] == ["领红包", "公司中标"]

        shutil.rmtree(index)
        nlpkit.Index(index, save_tiny_bert(tmp_path / "other", scale=0.1)).add(["领红包"])
        assert "was made with" in search()["error"]["message"]

        before, rows = label(), demo_rows("classify", 40)
        nlpkit.run("classify", rows, backbone=tiny_bert, lr=0.1, out=run, overwrite=True)
        assert label() == before and before["outputs"]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_kernels_and_the_framework_share_one_pool_of_threads(tiny_bert):
    """usearch brings an OpenMP of its own, and two pools would spin against each other."""
    pytest.importorskip("torch")
    code = f"""
import os, usearch.index, nlpkit, torch
model = nlpkit.load({str(tiny_bert)!r}, backend="torch", precision="fp32")
model.task.tokenizer.encode(["你好"] * 9), torch.ones(999, 999).softmax(1)
before = len(os.listdir("/proc/self/task"))
model.embed("你好")
print(len(os.listdir("/proc/self/task")) - before)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"0\n"
