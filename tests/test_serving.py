"""A real server, over loopback, and its page in a real browser."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import demo_rows, tiny_for

import nlpkit
from nlpkit.serving.batcher import Batcher, QueueFullError

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")

HTML = "<img src=x onerror=\"document.title='ran'\"><b>你好</b>"


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "nlpkit", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        [*command, "--precision", "fp32", "--json"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.server = server
                yield client
        finally:
            server.kill()


@pytest.fixture(scope="session")
def models(tmp_path_factory, copiers, tiny_bert):
    root, rows = tmp_path_factory.mktemp("served"), demo_rows("tag", 60)
    settings = {"max_steps": 60, "eval_steps": 60, "lr": 3e-3}
    nlpkit.run(
        "tag", rows, backbone=tiny_for(root / "base", "bert", rows), out=root / "tagger", **settings
    )
    nlpkit.run("classify", backbone=tiny_bert, max_steps=1, out=root / "labeller")
    nlpkit.Index(root / "index", tiny_bert).add(["公司中标", HTML, "加微信"])
    named = {
        "writer": copiers["ernie-gen"],
        "restorer": copiers["unilm-sms"],
        "embedder": tiny_bert,
    }
    for name, folder in named.items():
        shutil.copytree(folder, root / name)
    return {name: root / name for name in (*named, "tagger", "labeller", "index")}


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
    with pytest.raises(openai.NotFoundError, match=r"no model 'absent'.*one of: embedder, index"):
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
        ({"inputs": [1]}, 422, '"inputs" must be a text or a list of texts.'),
        ({"prompt": "a"}, 422, '"inputs": Field required. "prompt": Extra'),
        ({"inputs": ["a"], "model": None}, 400, "one of: writer, restorer, tagger, labeller."),
        ({"inputs": ["a"], "model": "index"}, 400, "to /search"),
        ({"inputs": ["a"], "model": "embedder"}, 400, "no threshold"),
        ({"inputs": ["a"], "model": "tagger", "n": 2}, 400, "doesn't generate, so it takes no n"),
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
        ("/embed", b"{}", 404, "POST /predict, POST /search, POST /v1/embeddings"),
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
    with serving(models["writer"], "--api-key", "secret", "--set", "max_queue=200") as own:
        assert own.post("/predict", json={"inputs": "你好"}).status_code == 401
        own.headers["Authorization"] = "Bearer secret"
        slow = {"inputs": [f"{n}公司中标" * 9 for n in range(200)], "n": 8}
        with ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(own.post, "/predict", json=slow)
            while not own.get("/health").json()["unanswered"]:
                time.sleep(0.002)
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


def test_an_idle_batcher_hears_a_signal_that_another_thread_was_given():
    batcher, closed_by = Batcher(most_waiting=1), []

    def close(name):
        closed_by.append(name)
        batcher.close()

    earlier = signal.signal(signal.SIGTERM, lambda *_: close("signal"))
    rescue = threading.Timer(30, close, ["rescue"])
    try:
        rescue.start()
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        batcher.work()
    finally:
        rescue.cancel()
        signal.signal(signal.SIGTERM, earlier)
    assert closed_by == ["signal"]


def test_requests_share_a_batch_and_a_bad_one_fails_alone():
    batcher, calls = Batcher(most_waiting=5), []

    def compute(inputs):
        calls.append(inputs)
        return [1 / x for x in inputs]

    answers = [batcher.submit("a", compute, inputs) for inputs in ([1, 2], [0], [4])]
    other = batcher.submit("b", compute, [5])
    with pytest.raises(QueueFullError):
        batcher.submit("a", compute, [6])
    batcher.close()
    threading.Thread(target=batcher.work).start()
    assert [answer.result() for answer in (answers[0], answers[2], other)] == [
        [1, 0.5],
        [0.25],
        [0.2],
    ]
    assert isinstance(answers[1].exception(), ZeroDivisionError)
    assert calls[0] == [1, 2, 0, 4]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert page.title() != "ran" and not page.locator("img, #result b, dd b").count()
    assert all(url.startswith(("http://127.0.0.1", "file:")) for url in requests)
    page.close()


def ask(page, client, model, *texts):
    page.goto(str(client.base_url))
    page.select_option("#model", label=page.locator("option", has_text=model).text_content())
    for box, text in zip(page.locator("textarea").all(), texts, strict=True):
        box.fill(text)
    page.click("#go")
    page.wait_for_selector("#result[aria-busy=false] > *")


def test_the_writing_aid(page, client):
    ask(page, client, "writer", "公司中标")
    suggestions = page.locator("#result button").all_text_contents()
    assert len(set(suggestions)) == len(suggestions) > 1
    with page.expect_response("**/predict") as asked_again:
        page.locator("#result button").nth(1).click()
    assert page.input_value("textarea") == "公司中标" + suggestions[1]
    assert asked_again.value.request.post_data_json["inputs"] == [["公司中标" + suggestions[1]]]


def test_the_page_marks_changes_and_spans_and_shows_html_as_text(page, client, models):
    ask(page, client, "restorer", HTML)
    assert page.locator("#result p").first.text_content() == HTML
    marks = page.evaluate("differences('伽微信𠮷', '加微信𠮷').map(e => e.innerHTML)")
    assert marks[1::2] == ["<del>伽</del>微信𠮷", "<ins>加</ins>微信𠮷"]
    tagger = nlpkit.load(models["tagger"], precision="fp32")
    text = "𠮷" + tagger.questions(demo_rows("tag", 1))[0][0][0] + HTML
    ask(page, client, "tagger", text)
    assert page.locator("#result").text_content() == text
    assert (
        page.locator("mark").all_text_contents() == [s["text"] for s in tagger.predict(text)] != []
    )
    ask(page, client, "index", "你好")
    assert HTML in page.locator("#result").text_content()
    ask(page, client, "embedder", HTML, HTML)
    assert "1.000" in page.locator("#result").text_content()
    ask(page, client, "labeller", HTML)
    assert page.locator("meter").count() > 1


def test_the_report_shows_html_as_text(page, tiny_bert, tmp_path):
    rows = [(f"{HTML}{n}", f"{HTML}好") for n in range(20)]
    result = nlpkit.run(
        "unilm-sms", rows, backbone=tiny_bert, max_steps=3, out=tmp_path, tokens="<b>"
    )
    page.goto((result.path / "report.html").as_uri())
    assert HTML in page.locator("dd").first.text_content()
    assert page.locator("svg polyline").count() > 1
    assert page.locator("ins").count() > 0
