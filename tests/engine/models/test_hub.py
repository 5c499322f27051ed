"""Models by name, from a small Hub on loopback and a cache in any state."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.errors import EntryNotFoundError
from support import save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.files import write_json
from nlpkit.engine.models.hub import find_model
from nlpkit.testing import tiny_model

NAME, COMMIT = "harbour/tiny", "c0ffee" + "0" * 34
POOLING = "sentence_transformers.models.Pooling"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        files = {
            file.relative_to(hub.files).as_posix(): file.read_bytes()
            for file in hub.files.rglob("*.*")
        }
        name = path.partition("/resolve/")[2].partition("/")[2]
        if NAME not in path:
            self.reply(401, **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)}
                for key, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif not name:
            siblings = [{"rfilename": key} for key in files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(401, **{"X-Error-Code": "GatedRepo"})
        elif name in hub.withheld:
            self.reply(400)
        elif name in files:
            self.reply(200, files[name], ETag=digest(files[name]))
        else:
            self.reply(404, **{"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (
            headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository, and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(files=tmp_path / "hub", requests=[], gated=False, withheld=())
    server.hub.reachable = lambda yes: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not yes)
    server.hub.reachable(True)
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def publish(hub, kind):
    """Gives the file that changes its results, though transformers' tokenizers don't fetch it."""
    if kind == "generator":
        tiny_model(hub.files, "gpt2", architectures=["GPT2LMHeadModel"])
        settings = {"num_beams": 3, "max_new_tokens": 5, "no_repeat_ngram_size": 1}
        write_json(hub.files / "generation_config.json", settings)
        return "generation_config.json"
    save_tiny_bert(hub.files, architectures=["BertForMaskedLM"])
    if kind == "embedder":
        modules = [
            {"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"},
            {"idx": 1, "path": "1_Pooling", "type": POOLING},
        ]
        write_json(hub.files / "modules.json", modules)
        pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        write_json(hub.files / "1_Pooling" / "config.json", pooling)
    return "modules.json"


def fetch(*names):
    """A file at a time, as other programs do."""
    for name in names:
        try:
            huggingface_hub.hf_hub_download(NAME, name)
        except EntryNotFoundError:
            continue


def result(name):
    model = nlpkit.load(name, precision="fp32")
    return model.predict("a b") if model.task.decoder else model.embed("你好").tolist()


TOKENIZER = (
    *("vocab.txt", "tokenizer.json", "tokenizer_config.json"),
    *("added_tokens.json", "special_tokens_map.json"),
)
KINDS = ["generator", "embedder", "encoder"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_part_of_a_cache_gives_the_same_result_or_a_refusal(kind, hub, tmp_path, monkeypatch):
    decisive = publish(hub, kind)
    expected = result(hub.files)
    groups = [("config.json",), TOKENIZER, ("model.safetensors",), (decisive,)]
    for n, chosen in enumerate(c for size in (0, 2, 3, 4) for c in combinations(groups, size)):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"cache-{n}"))
        fetch(*(name for group in chosen for name in group))
        hub.reachable(False)
        if len(chosen) == len(groups) and kind != "embedder":
            assert result(NAME) == expected
        else:
            with pytest.raises(NlpkitError, match="can't be fetched"):
                result(NAME)
        hub.reachable(True)
        assert result(NAME) == expected
        hub.requests.clear()
        assert (result(NAME), hub.requests) == (expected, [])


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("listed", [False, True])
def test_what_a_tokenizer_left_out_is_fetched_and_never_guessed(kind, listed, hub):
    decisive = publish(hub, kind)
    fetch("config.json", "model.safetensors", *TOKENIZER)
    if listed:
        huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")
    hub.reachable(False)
    with pytest.raises(NlpkitError, match=rf"(?s)Only part.*{decisive}.*network.*its folder"):
        result(NAME)
    hub.reachable(True)
    assert result(NAME) == result(hub.files)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_snapshot_needs_no_request(kind, hub):
    publish(hub, kind)
    huggingface_hub.snapshot_download(NAME)
    hub.requests.clear()
    assert (result(NAME), hub.requests) == (result(hub.files), [])


@pytest.mark.parametrize("name", ["config.json", "1_Pooling/config.json", "model.safetensors"])
def test_a_download_that_was_stopped_goes_on(name, hub):
    publish(hub, "embedder")
    hub.withheld = [name]
    for _ in range(2):
        with pytest.raises(NlpkitError, match="can't be fetched"):
            result(NAME)
    hub.withheld = []
    assert result(NAME) == result(hub.files)


def test_a_warm_load_imports_no_hub_client_until_the_cache_changes(hub, monkeypatch):
    monkeypatch.setattr("nlpkit.engine.models.memo._SETTLED_SECONDS", 0)
    publish(hub, "embedder")
    find_model(NAME)
    folder = find_model(NAME)
    code = (
        f"from nlpkit.engine.models.hub import find_model; print(find_model({NAME!r}));"
        "import sys; assert 'huggingface_hub.file_download' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{folder}\n"
    (folder / "1_Pooling" / "config.json").unlink()
    assert (find_model(NAME) / "1_Pooling" / "config.json").exists()


def test_a_folder_named_for_the_publisher_does_not_hide_a_model(hub, tmp_path, monkeypatch):
    publish(hub, "embedder")
    (tmp_path / "harbour").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry().data["backbones"], "short", NAME)
    assert result("short") == result(NAME) == result(hub.files)


def test_a_run_that_is_not_there_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NlpkitError, match=r"runs/titles is not a folder\. Give a run folder"):
        nlpkit.load("runs/titles")
    assert hub.requests == []


def test_a_gated_or_private_model_says_to_log_in(hub):
    publish(hub, "encoder")
    hub.gated = True
    for name, cause in ((NAME, "is gated. Accept its terms"), ("harbour/other", "is private")):
        with pytest.raises(NlpkitError, match=f"{cause}.*hf auth login") as refusal:
            nlpkit.load(name)
        assert "network" not in str(refusal.value)


def test_advice_on_a_mirror_covers_large_files(hub):
    hub.reachable(False)
    with pytest.raises(NlpkitError, match=r"HF_ENDPOINT.*HF_HUB_DISABLE_XET=1"):
        nlpkit.load(NAME)


@pytest.mark.weights
def test_a_downloaded_model_needs_no_network(monkeypatch):
    nlpkit.load("all-MiniLM-L6-v2")
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It connected."))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert nlpkit.load("all-MiniLM-L6-v2").dimension == 384
