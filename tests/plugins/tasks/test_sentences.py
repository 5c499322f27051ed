"""Embeddings, losses and matching, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, make_backend, make_task, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.tasks.sentences.rows import best_threshold, scored_pairs, shape_of

TEXTS = ["你好", "", " New  York 上班 ", "公司合同中标" * 90, "The quick brown fox. " * 150, "你好"]
A, B = ["你好", "公司中标", "加微信", "天地人"], ["学习好", "合同金额", "电话", "你我他"]
NEGATIVES = ["红包", "上班", "在说", "万元"]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def lively_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("lively"), scale=0.3)


def load(path, backend_name, device="cpu", **settings):
    make_backend(backend_name, device)
    return nlpkit.load(path, backend=backend_name, device=device, precision="fp32", **settings)


def saved_by_peer(peer, backbone, folder, modes, normalize=False, include_prompt=True, **options):
    modules = peer.sentence_transformer.modules
    stack = [
        modules.Transformer(str(backbone), max_seq_length=24),
        modules.Pooling(32, modes, include_prompt=include_prompt),
        *[modules.Normalize()] * normalize,
    ]
    peer.SentenceTransformer(modules=stack, **options).save(str(folder), create_model_card=False)
    return peer.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.weights
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "multilingual-MiniLM"])
def test_published_models(name, peer, backend_name, device):
    ours = load(name, backend_name, device).embed(TEXTS)
    theirs = peer.SentenceTransformer(str(find_model(name)), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_a_bare_encoder_is_mean_pooled(peer, lively_bert, backend_name, device):
    theirs = peer.SentenceTransformer(str(lively_bert), device="cpu").encode(TEXTS)
    model = load(lively_bert, backend_name, device)
    np.testing.assert_allclose(model.embed(TEXTS), theirs, atol=1e-4)
    assert (model.embed("你好").shape, model.embed([]).shape) == ((32,), (0, 32))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_prompts(
    include_prompt, peer, lively_bert, tmp_path, backend_name, device
):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    prompts = {"query": "你说 ", "document": "他说 ", "other": "天 "}
    theirs = saved_by_peer(
        peer,
        lively_bert,
        tmp_path,
        modes,
        True,
        include_prompt,
        prompts=prompts,
        default_prompt_name="other",
    )
    ours = load(tmp_path, backend_name, device)
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(ours.embed(TEXTS, "query"), theirs.encode_query(TEXTS), atol=1e-5)
    named = load(tmp_path, backend_name, device, prompt_name="document")
    np.testing.assert_allclose(named.embed(TEXTS), theirs.encode_document(TEXTS), atol=1e-5)


def test_the_old_spelling_and_a_module_that_we_lack(peer, lively_bert, tmp_path, backend_name):
    folder = shutil.copytree(lively_bert, tmp_path / "old")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}

    def write_modules():
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ]
        (folder / "modules.json").write_text(json.dumps(modules))

    write_modules()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 32, **flags})
    )
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    theirs = peer.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(load(folder, backend_name).embed(TEXTS), theirs, atol=1e-4)
    kinds["2_LSTM"] = "LSTM"
    write_modules()
    with pytest.raises(NlpkitError, match="LSTM"):
        load(folder, backend_name)


@pytest.mark.parametrize(
    ("loss", "third"),
    [
        ("cosent", [0.5, 4, 2, 2]),
        ("in-batch", None),
        ("in-batch", NEGATIVES),
        ("classifier", [0, 1, 1, 0]),
    ],
)
def test_losses(loss, third, peer, lively_bert, backend):
    import torch

    rows = list(zip(A, B, *([map(str, third)] if third else []), strict=True))
    task = make_task(
        "sentence-transformer", lively_bert, backend, "pretrained", rows=rows, loss=loss, scale=20
    )
    with backend.inference():
        ours = backend.numpy(task.loss(task.encode(rows))) / len(rows)

    model = peer.SentenceTransformer(str(lively_bert), device="cpu").eval()
    kinds = peer.sentence_transformer.losses
    if loss == "classifier":
        theirs = kinds.SoftmaxLoss(model, 32, 2)
        head = {
            k.removeprefix("classifier."): torch.tensor(v) for k, v in task.state().weights.items()
        }
        theirs.classifier.load_state_dict(head)
    else:
        theirs = (kinds.CoSENTLoss if loss == "cosent" else kinds.MultipleNegativesRankingLoss)(
            model
        )
    columns = [A, B, *([third] if third is NEGATIVES else [])]
    labels = None if loss == "in-batch" else torch.tensor(third)
    assert ours == pytest.approx(
        theirs(list(map(model.preprocess, columns)), labels).item(), rel=1e-4
    )


def test_a_repeated_positive_is_not_a_negative(lively_bert, backend):
    rows = [("你好", "学习"), ("天地", "学习")]
    task = make_task("sentence-transformer", lively_bert, backend, rows=rows)
    assert backend.numpy(task.loss(task.encode(rows))) == 0


@given(st.lists(st.tuples(st.sampled_from([-0.5, 0.1, 0.2, 0.7, 0.9]), st.booleans()), min_size=1))
def test_the_threshold_is_the_most_accurate(pairs):
    def right(threshold):
        return sum((cosine > threshold) == similar for cosine, similar in pairs)

    best = best_threshold(*zip(*pairs, strict=True))
    assert right(best) == max(map(right, np.arange(-0.95, 1, 0.1)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("1", "甲", "乙"), ("0", "丙", "丁")], "Text 1 of every pair is a label"),
        ([("甲", "乙", "1"), ("丙", "丁", "0"), ("戊", "己", "?")], "has the label '\\?'"),
        ([("甲", "乙", "同义"), ("丙", "丁", "异义")] * 3, "has the label '同义'"),
    ],
)
def test_labels_are_not_mistaken_for_texts(rows, message):
    with pytest.raises(NlpkitError, match=message):
        shape_of(rows)


def topical_rows(count, seed):
    """Texts are similar if they draw on the same quarter of the characters."""
    rng = np.random.default_rng(seed)

    def text(topic):
        return "".join(rng.choice(list(CHARACTERS[topic::4]), 3))

    return [(text(n % 4), text(n % 4), text((n + rng.integers(1, 4)) % 4)) for n in range(count)]


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("labelled", {}),
        ("labelled", {"loss": "classifier"}),
        ("labelled", {"pooling": "max"}),
        ("scored", {"pooling": "cls"}),
        ("positive", {}),
        ("triplets", {}),
    ],
    ids=str,
)
def test_each_shape_trains_a_matcher(shape, settings, tiny_bert, tmp_path, backend_name):
    triplets = topical_rows(300, 0)
    low, high = ("0", "1") if shape == "labelled" else ("0.5", "4.5")
    rows = {"triplets": triplets, "positive": [row[:2] for row in triplets]}.get(shape) or [
        pair for a, b, c in triplets for pair in ((a, b, high), (a, c, low))
    ]
    settings |= {"max_steps": 120, "eval_steps": 120, "lr": 5e-3, "dropout": 0}
    result = nlpkit.run(
        "sentence-transformer",
        rows,
        backbone=tiny_bert,
        out=tmp_path,
        backend=backend_name,
        **settings,
    )
    ranking = ["ndcg@10", "mrr@10", "recall@1", "recall@10"]
    wanted = {"scored": ["spearman"], "positive": ranking, "triplets": ranking}
    assert list(result.metrics) == wanted.get(shape, ["accuracy", "f1", "spearman"])
    model = nlpkit.load(result.path)
    unseen = topical_rows(50, 1)
    outputs = model.predict([pair for a, b, c in unseen for pair in ((a, b), (a, c))])
    right = [
        output["label"] == ("similar", "dissimilar")[n % 2] for n, output in enumerate(outputs)
    ]
    assert np.mean(right) > 0.85


def test_the_threshold_is_fitted_on_dev_alone(lively_bert, tmp_path):
    dev = [("你好", "你好", "1"), ("天地", "公司合同", "0")]
    flipped = [("学习", "学习", "0"), ("红包", "加微信", "1")]
    train = list(zip(B, NEGATIVES, "0101", strict=True))
    result = nlpkit.run(
        "sentence-transformer", train, dev, flipped, backbone=lively_bert, out=tmp_path, lr=1e-9
    )
    model = nlpkit.load(result.path)
    threshold = model.task.facts["threshold"]
    assert threshold == pytest.approx(
        np.mean([o["score"] for o in model.predict([r[:2] for r in dev])])
    )
    assert result.metrics["accuracy"] == 1 > result.test.metrics["accuracy"]
    assert model.evaluate(flipped).metrics == result.test.metrics
    assert model.task.facts["threshold"] == threshold
    scored = [(*dev[0][:2], 4.5), (*dev[1][:2], 2)]
    assert model.evaluate(scored).metrics == pytest.approx({"accuracy": 1, "f1": 1, "spearman": 1})


def test_an_untrained_model_is_scored_but_gives_no_labels(lively_bert):
    model = nlpkit.load(lively_bert)
    assert model.evaluate([("你好", "你好", 5), ("天", "公司", 0.5)]).metrics == pytest.approx(
        {"spearman": 1}
    )
    with pytest.raises(NlpkitError, match="nlpkit run sentence-transformer"):
        model.predict([("你好", "学习")])


def test_text_that_the_tokenizer_cannot_read_is_pointed_out(lively_bert, caplog):
    model = nlpkit.load(lively_bert)
    model.embed(["你好天地人"])
    assert "tokenizer" not in caplog.text
    model.embed(["你好天地人鑫"])
    assert "one unknown token" in caplog.text and "doesn't know" not in caplog.text
    model.embed(["鑫淼你"])
    assert "doesn't know much of this text" in caplog.text


def test_any_run_folder_embeds(copiers):
    vectors = nlpkit.load(copiers["ernie-gen"], precision="fp32").embed(["你好", "学习好", "你好"])
    assert vectors.shape == (3, 32)
    assert (vectors[0] == vectors[2]).all() and (vectors[0] != vectors[1]).any()


def test_a_run_passes_its_way_of_embedding_to_the_next(lively_bert, tmp_path):
    rows, still = topical_rows(20, 0), {"max_steps": 1, "lr": 1e-9}
    chosen = {"pooling": "cls", "normalize": True, "prompt": "天"}
    nlpkit.run(
        "sentence-transformer", rows, backbone=lively_bert, out=tmp_path / "a", **still | chosen
    )
    nlpkit.run("sentence-transformer", rows, backbone=tmp_path / "a", out=tmp_path / "b", **still)
    expected = nlpkit.load(lively_bert, precision="fp32", **chosen).embed(A)
    np.testing.assert_allclose(
        nlpkit.load(tmp_path / "b", precision="fp32").embed(A), expected, atol=1e-5
    )


def test_a_dict_is_not_read_as_its_keys(lively_bert):
    with pytest.raises(NlpkitError, match="list of rows"):
        nlpkit.load(lively_bert).embed({"text": A})


def test_scores_may_have_a_decimal_comma():
    rows = [("甲", "乙", "4,75"), ("丙", "丁", "0,5"), ("戊", "己", "2,25")]
    assert scored_pairs(rows)[1] == [4.75, 0.5, 2.25]


def with_roles(peer, backbone, folder, **options):
    """A model whose queries and documents each have a prompt and a length of their own."""
    modules = peer.sentence_transformer.modules
    reader = modules.Transformer(
        str(backbone), max_seq_length=24, query_length=8, document_length=40
    )
    stack = [reader, modules.Pooling(32, "mean", include_prompt=False)]
    prompts = {"query": "你说", "document": "他在说"}
    model = peer.SentenceTransformer(modules=stack, prompts=prompts, **options)
    model.save(str(folder), create_model_card=False)
    return peer.SentenceTransformer(str(folder), device="cpu").eval()


def test_queries_and_documents_have_their_own_lengths(peer, lively_bert, tmp_path):
    theirs = with_roles(peer, lively_bert, tmp_path / "model")
    ours = nlpkit.load(tmp_path / "model", precision="fp32")
    exported = nlpkit.export(tmp_path / "model", "sentence-transformers")
    for model in (theirs, peer.SentenceTransformer(str(exported), device="cpu")):
        encoders = {"query": model.encode_query, "document": model.encode_document}
        for role, encode in (encoders | {None: model.encode}).items():
            np.testing.assert_allclose(ours.embed(TEXTS, role), encode(TEXTS), atol=1e-4)
    read = [ours.characters_embedded(["天" * 99], role) for role in ("query", "document", None)]
    assert read == [[4], [35], [22]]


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_training_and_predicting_follow_the_models_prompts_and_similarity(
    similarity, peer, lively_bert, tmp_path, backend_name
):
    import torch

    theirs = with_roles(peer, lively_bert, tmp_path / "model", similarity_fn_name=similarity)
    u, v = theirs.encode_query(A), theirs.encode_document(B)
    logits = theirs.similarity(u, v) * (20 if similarity == "cosine" else 1)
    rows, out = list(zip(A, B, strict=True)), tmp_path / "run"
    still = {"max_steps": 1, "lr": 1e-9, "dropout": 0, "precision": "fp32", "backend": backend_name}
    dev = list(zip(B, NEGATIVES, strict=True))
    result = nlpkit.run(
        "sentence-transformer", rows, dev, backbone=tmp_path / "model", out=out, **still
    )
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(4)).item()
    assert result.loss == pytest.approx(loss, rel=1e-3)
    scores = [output["score"] for output in load(out, backend_name).predict(rows)]
    assert scores == pytest.approx(theirs.similarity_pairwise(u, v).tolist(), rel=1e-4)
    exported = peer.SentenceTransformer(str(nlpkit.export(out, "sentence-transformers")))
    assert exported.similarity_fn_name == similarity


def test_a_similarity_that_we_lack_is_refused(peer, lively_bert, tmp_path):
    saved_by_peer(peer, lively_bert, tmp_path, "mean")
    (tmp_path / "config_sentence_transformers.json").write_text('{"similarity_fn_name": "maxsim"}')
    with pytest.raises(NlpkitError, match="scores by maxsim"):
        nlpkit.load(tmp_path)
