"""OpenAI's completions, through its own client, and /predict's streams."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from servers import ANSWERS, chat_model, serving

import nlpkit
from nlpkit.serving.app import create_app
from nlpkit.serving.batcher import Batcher
from nlpkit.serving.service import Served, ServerSettings

openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COUNT = ANSWERS["count"]
ENDLESS = {"min_length": 1900, "max_target_length": 1900}


def said(text):
    return [{"role": "user", "content": text}]


def client_of(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    return chat_model(tmp_path_factory)


@pytest.fixture(scope="module")
def model(chatter):
    return nlpkit.load(chatter, precision="fp32")


@pytest.fixture(scope="module")
def server(chatter, copiers):
    with serving(chatter, *copiers.values(), "--set", "max_text=5000") as own:
        yield own


@pytest.fixture(scope="module")
def api(server):
    return client_of(server.base_url)


def ask(api, text, **options):
    options = {"model": "chatter", "messages": said(text), "temperature": 0} | options
    return api.chat.completions.create(**options)


def contents(answer):
    return [choice.message.content for choice in answer.choices]


def streamed(chunks):
    """Each choice's text and reason for ending."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        piece = choice.text if hasattr(choice, "text") else choice.delta.content or ""
        texts[choice.index] = texts.get(choice.index, "") + piece
        reasons |= {choice.index: choice.finish_reason} if choice.finish_reason else {}
    return [(texts[n], reasons[n]) for n in range(len(texts))]


def test_an_answer_whole_and_in_chunks(api, model):
    answer = ask(api, "你好")
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert contents(answer) == [ANSWERS["你好"]] and answer.choices[0].finish_reason == "stop"
    read, forward = [], model.task.backbone.forward
    model.task.backbone.forward = lambda x, *more: read.append(len(x.ids)) or forward(x, *more)
    written = len(model.task.tokenizer.encode([model.predict("你好")])[0]) + 1
    assert answer.usage.to_dict() == {
        "prompt_tokens": read[0],
        "completion_tokens": written,
        "total_tokens": read[0] + written,
    }

    chunks = list(ask(api, "你好", stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert streamed(chunks) == [(ANSWERS["你好"], "stop")] and len(chunks) > 8
    assert chunks[0].choices[0].delta.role == "assistant" and len({own.id for own in chunks}) == 1
    assert [own.usage for own in chunks] == [None] * (len(chunks) - 1) + [answer.usage]
    with api.chat.completions.stream(model="chatter", messages=said("html"), top_p=0) as helper:
        assert contents(helper.get_final_completion()) == [ANSWERS["html"]]


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({"stop": "two"}, "one, ", "stop", 8),
        ({"stop": ["e; f", "threx", ""]}, "one, two, thre", "stop", 18),
        ({"stop": "four.!"}, COUNT, "stop", len(COUNT) + 1),
        ({"stop": "twx", "max_tokens": 7}, "one, tw", "length", 7),
        ({"max_completion_tokens": 3}, "one", "length", 3),
        ({"max_tokens": 10**12}, COUNT, "stop", len(COUNT) + 1),
    ],
)
def test_where_an_answer_ends(options, text, reason, tokens, api):
    answer = ask(api, "count", **options)
    assert (*contents(answer), answer.choices[0].finish_reason) == (text, reason)
    assert answer.usage.completion_tokens == tokens
    assert streamed(ask(api, "count", stream=True, **options)) == [(text, reason)]


def test_seeds_and_samples(api):
    hot = {"temperature": 2, "max_tokens": 40, "n": 3}
    answer = ask(api, "?", seed=-5, **hot)
    first = contents(answer)
    assert len(set(first)) == 3 and contents(ask(api, "?", seed=-5, **hot)) == first
    assert [text for text, _ in streamed(ask(api, "?", seed=-5, stream=True, **hot))] == first
    others = [contents(ask(api, "?", **seed, **hot)) for seed in ({"seed": 5}, {}, {})]
    assert len({tuple(own) for own in (first, *others)}) == 4
    assert answer.usage.prompt_tokens == ask(api, "?", max_tokens=1).usage.prompt_tokens
    assert contents(ask(api, "count", n=2)) == [COUNT] * 2


def test_parts_the_developer_role_and_harmless_defaults(api, model):
    parts = [{"type": "text", "text": text} for text in ("你好", "count")]
    answered = ask(api, "count").choices[0].message.model_dump()
    messages = [{"role": "developer", "content": "html"}, *said("a"), answered, *said(parts)]
    defaults = {"stop": None, "n": None, "tools": [], "logprobs": False, "presence_penalty": 0.0}
    defaults |= {"response_format": {"type": "text"}, "user": "me", "logit_bias": None}
    answer = ask(api, "", messages=messages, max_tokens=9, **defaults)
    plain = [{"role": "system", "content": "html"}, *said("a")]
    plain += [{"role": "assistant", "content": COUNT}, *said("你好\ncount")]
    assert contents(answer) == model.varied(max_target_length=9).predict([plain])
    assert answer.usage == ask(api, "", messages=plain, max_tokens=9).usage


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("options", "param", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools", 'apply "tools"'),
        ({"logit_bias": {"5": 1}}, "logit_bias", "apply"),
        ({"logprobs": True}, "logprobs", "apply"),
        ({"frequency_penalty": 0.5}, "frequency_penalty", "apply"),
        ({"response_format": {"type": "json_object"}}, "response_format", "apply"),
        ({"extra_body": {"top_k": 5}}, "top_k", "apply"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"max_tokens": 0}, "max_tokens", "greater than 0"),
        ({"stop": [1]}, "stop", '"stop.0"'),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": said(IMAGE)}, "messages", '"messages.0.content": Only parts like'),
        ({"messages": said("")}, "messages", "are empty"),
        ({"messages": said(None)}, "messages", "no content"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages", '"messages.0.role"'),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "messages", "last message"),
        ({"messages": said("a" * 3000), "stream": True}, "messages", "reads only"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(options, param, message, api):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(api, "count", **options)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_limits_and_models(api, copiers):
    for options in ({"n": 257}, {"messages": said("a" * 5001)}):
        with pytest.raises(openai.APIStatusError) as caught:
            ask(api, "count", **options)
        assert caught.value.status_code == 413
    with pytest.raises(openai.NotFoundError, match=r"one of: chatter\."):
        ask(api, "count", model="gpt")
    with pytest.raises(openai.BadRequestError, match="not a chat model"):
        ask(api, "count", model=copiers["ernie-gen"].name)
    with pytest.raises(openai.BadRequestError, match="doesn't complete texts"):
        api.completions.create(model=copiers["unilm-sms"].name, prompt="天")
    for options, message in ({"prompt": [1]}, "a list of texts"), ({"logprobs": 0}, "logprobs"):
        with pytest.raises(openai.BadRequestError, match=message):
            api.completions.create(model="chatter", **{"prompt": "a"} | options)


def test_prompts_are_completed(api, model, copiers):
    prompts, writer = ["天地人你我他好学习" * 2, "公司"], copiers["ernie-gen"]
    options = {"model": writer.name, "prompt": prompts, "n": 2, "temperature": 0}
    answer = api.completions.create(**options)
    openai.types.Completion.model_validate(answer.to_dict())
    long, short = nlpkit.load(writer, precision="fp32", max_target_length=16).predict(prompts)
    expected = [(long, "length")] * 2 + [(short, "stop")] * 2
    assert [(own.text, own.finish_reason) for own in answer.choices] == expected
    assert streamed(api.completions.create(**options, stream=True)) == expected

    raw = api.completions.create(model="chatter", prompt="one, ", temperature=0)
    assert raw.choices[0].text == model.varied(template=False, max_target_length=16).predict(
        "one, "
    )
    assert raw.usage.prompt_tokens < ask(api, "one, ", max_tokens=1).usage.prompt_tokens


def events(server, **body):
    reply = server.post("/predict", json=body | {"stream": True})
    *found, done, nothing = reply.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "") and "event-stream" in reply.headers[
        "content-type"
    ]
    return [json.loads(event.removeprefix("data: ")) for event in found]


def test_predict_takes_messages_and_streams(server, copiers):
    expected = {"model": "chatter", "outputs": [COUNT]}
    for inputs in ("count", said("count"), [said("count")], [{"messages": said("count")}]):
        assert (
            server.post("/predict", json={"model": "chatter", "inputs": inputs}).json() == expected
        )
    *pieces, whole = events(server, model="chatter", messages=said("count"))
    assert "".join(own["text"] for own in pieces) == COUNT and pieces[9:] and whole == expected
    name = copiers["unilm-sms"].name
    assert events(server, model=name, inputs=[{"disguised": "你好"}]) == [
        {"model": name, "outputs": ["你好"]}
    ]


@contextmanager
def watched_server(chatter, before_step, **settings):
    """A server in this process, which tells `before_step` how many rows each step has."""
    model, batcher = nlpkit.load(chatter, precision="fp32", **settings), Batcher(100)
    extend = model.task.backbone.extend

    def watched(tokens, *more):
        batcher.pause()
        before_step(len(tokens.lengths), batcher)
        return extend(tokens, *more)

    def work():
        with model.task.backend.inference():
            batcher.work()

    model.task.backbone.extend = watched
    app = create_app({"chatter": Served(model)}, batcher, ServerSettings(), None)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="off", ws="none"))
    threads = [threading.Thread(target=own, daemon=True) for own in (server.run, work)]
    for thread in threads:
        thread.start()
    wait_for(lambda: server.started)
    try:
        yield (
            client_of(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"),
            batcher,
        )
    finally:
        batcher.give_up()
        server.should_exit = True
        for thread in threads:
            thread.join()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("fails", [False, True])
def test_unlike_requests_share_a_batch_and_outlive_its_failure(fails, chatter):
    def answer(n):
        options = {"seed": n, "temperature": n / 3, "top_p": 1 - n / 20, "stop": f"<{n}>"}
        return streamed(ask(api, "count" * (1 + 40 * n), max_tokens=30 + n, stream=True, **options))

    def before_step(count, batcher):
        if not rows:
            wait_for(lambda: batcher.unanswered == 6)
        rows.append(count)
        if fails and len(rows) == 12:
            raise MemoryError

    rows = []
    with watched_server(chatter, before_step, **ENDLESS) as (api, _), ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, range(6)))
        assert max(rows) == 6 and len(rows) < 60
        assert together == [answer(n) for n in range(6)]


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_stops_its_decoding(streams, chatter):
    steps = []
    with watched_server(chatter, lambda n, _: steps.append(time.sleep(0.01)), **ENDLESS) as both:
        api, batcher = both
        if streams:
            with ask(api, "count", stream=True) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(api, "count", timeout=0.3)
        wait_for(lambda: not batcher.unanswered)
        assert contents(ask(api, "count", max_tokens=3)) == ["one"]
        count = len(steps)
        assert contents(ask(api, "count", stop="two")) == ["one, "]
        assert count < 500 and len(steps) - count == 7


def test_the_key_the_queue_and_a_shutdown_apply_to_streams(chatter):
    settings = ENDLESS | {"max_queue": 100, "grace_seconds": 0}
    with serving(
        chatter, "--api-key", "k", *(f"--set={k}={v}" for k, v in settings.items())
    ) as own:
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(own.base_url), "count")
        api = client_of(own.base_url, "k")
        chunks = ask(api, "count", n=100, stream=True)
        with pytest.raises(openai.RateLimitError):
            ask(api, "count", stream=True)
        own.server.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(chunks)
        assert own.server.wait(60) == 0
