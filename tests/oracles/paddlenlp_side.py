"""What needs PaddleNLP, which runs in an environment of its own: python THIS FOLDER

It saves small random models with their outputs, and runs the models that nlpkit exported there.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import paddle
import sentencepiece
from paddlenlp import transformers as library

import nlpkit
from nlpkit.plugins.bridges import paddlenlp_bridge

root = Path(sys.argv[1])
case = json.loads((root / "case.json").read_text("utf-8"))
sizes, source, target = case["sizes"], case["source"], case["target"]
results = {}


def randomised(model, name, config=None):
    model.eval()
    rng = np.random.default_rng(0)
    for key, parameter in model.state_dict().items():
        centre = ("ln" in key or "norm" in key) and key.endswith("weight")
        if parameter.is_floating_point():
            parameter.set_value((rng.normal(0, 0.2, parameter.shape) + centre).astype("float32"))
    if config:  # ErnieForGeneration's save_pretrained no longer works
        paddle.save(model.state_dict(), str(root / name / "model_state.pdparams"))
        config = {"init_args": [config], "init_class": type(model).__name__}
        (root / name / "model_config.json").write_text(json.dumps(config))
    else:
        model.save_pretrained(str(root / name))
    lines = "\n".join(case["vocabulary"]) + "\n"
    (root / name / "vocab.txt").write_text(lines, "utf-8")
    return model


def infilling():
    """Three passes, each reusing the keys and values of those before it."""
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = (
        sizes | dropouts | {"hidden_act": "relu", "type_vocab_size": 4, "initializer_range": 0.02}
    )
    model = randomised(library.ErnieForGeneration(config), "ernie-gen", config)
    s, t = len(source), len(target)

    def flow(ids, first_position, segment, mask, cache, encode_only):
        return model(
            paddle.to_tensor([ids]),
            sent_ids=paddle.full([1, len(ids)], segment, "int64"),
            pos_ids=paddle.arange(first_position, first_position + len(ids))[None],
            attn_bias=paddle.to_tensor(mask[None], "float32"),
            past_cache=cache,
            encode_only=encode_only,
        )

    cache = flow(source, 0, 0, np.ones((s, s)), None, True)[2]["caches"]
    more = flow(target, s, 3, np.hstack([np.ones((t, s)), np.tri(t)]), cache, True)[2]["caches"]
    cache = tuple(
        [paddle.concat(pair, 1) for pair in zip(old, new, strict=True)]
        for old, new in zip(cache, more, strict=True)
    )
    mask = np.hstack([np.ones((t, s)), np.tri(t, k=-1), np.eye(t)])
    results["ernie-gen"] = flow([case["query"]] * t, s, 3, mask, cache, False)[1][0].tolist()


def seq2seq_logits(model):
    output = model(paddle.to_tensor([source]), decoder_input_ids=paddle.to_tensor([target]))
    return (output[0] if isinstance(output, tuple) else output)[0].tolist()


def generators():
    shape = case["bart"] | {"num_encoder_layers": 2, "num_decoder_layers": 2}
    for name, own in (("Pegasus", shape), ("Bart", shape), ("T5", case["t5"])):
        config = getattr(library, f"{name}Config")(**own, vocab_size=sizes["vocab_size"])
        model = getattr(library, f"{name}ForConditionalGeneration")(config)
        results[name.lower()] = seq2seq_logits(randomised(model, name.lower()))


def probabilities(model, tokenizer):
    inputs = {key: paddle.to_tensor([value]) for key, value in tokenizer(case["texts"][0]).items()}
    return paddle.nn.functional.softmax(model(**inputs))[0].tolist()


def classifiers():
    for name in ("Bert", "Ernie", "Roberta"):
        own = {"use_task_id": True} if name == "Ernie" else {}
        config = getattr(library, f"{name}Config")(**sizes, **own, num_labels=3)
        model = getattr(library, f"{name}ForSequenceClassification")(config)
        tokenizer_file = root / name.lower() / "vocab.txt"
        randomised(model, name.lower())
        results[name.lower()] = probabilities(model, library.BertTokenizer(str(tokenizer_file)))


def tokenizers():
    randeng = library.PegasusChineseTokenizer(str(root / "randeng" / "vocab.txt"))
    results["randeng"] = [randeng(text)["input_ids"] for text in case["texts"]]
    folder = root / "ernie-tiny"
    folder.mkdir()
    words = ["公司", "中标金额", "红包", "new"]
    with (folder / "spm_cased_simp_sampled.model").open("wb") as file:
        lines = [" ".join(words).lower(), *(" ".join(text.lower()) for text in case["texts"])] * 9
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=120, hard_vocab_limit=False
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm_cased_simp_sampled.model"))
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
    vocabulary += [pieces.id_to_piece(n) for n in range(3, len(pieces) - 4)]
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n", "utf-8")
    (folder / "dict.wordseg.pickle").write_bytes(pickle.dumps(dict.fromkeys(words, 1), protocol=2))
    names = ("vocab.txt", "spm_cased_simp_sampled.model", "dict.wordseg.pickle")
    tiny = library.ErnieTinyTokenizer(*(str(folder / name) for name in names))
    results["ernie-tiny"] = [tiny(text)["input_ids"][1:-1] for text in case["texts"]]


def exported():
    for name in ("bert", "ernie"):
        folder = str(root / f"exported-{name}")
        model = library.AutoModelForSequenceClassification.from_pretrained(folder)
        model.eval()
        tokenizer = library.AutoTokenizer.from_pretrained(folder)
        results[f"exported-{name}"] = probabilities(model, tokenizer)
        results[f"exported-{name}-ids"] = [tokenizer(t)["input_ids"][1:-1] for t in case["texts"]]
    for name in ("Pegasus", "Bart"):
        kind = getattr(library, f"{name}ForConditionalGeneration")
        model = kind.from_pretrained(str(root / f"exported-{name.lower()}"))
        model.eval()
        results[f"exported-{name.lower()}"] = seq2seq_logits(model)


def bridge():
    rows = [("加微信领红包", "a"), ("你好", "b"), ("公司中标", "a"), ("天地", "b")]
    for name in ("RoFormer", "Albert"):
        config = getattr(library, f"{name}Config")(**sizes, embedding_size=32)
        model = randomised(getattr(library, f"{name}Model")(config), name)
        tokenizer = library.BertTokenizer(str(root / name / "vocab.txt"))
        tokenizer.save_pretrained(str(root / name))
        backbone, text = f"paddlenlp:{root / name}", case["texts"][0]
        theirs = model(paddle.to_tensor([tokenizer(text)["input_ids"]]))[0][0].mean(0).numpy()
        ours = nlpkit.load(backbone).embed([text, "好"])[0]
        settings = {"max_steps": 40, "eval_steps": 40, "lr": 3e-3, "out": root / f"{name}-run"}
        run = nlpkit.run("classify", rows, [("上班", "a")], backbone=backbone, **settings)
        try:
            nlpkit.run("ernie-gen", backbone=backbone)
        except nlpkit.NlpkitError as error:
            accuracy = nlpkit.load(run.path).evaluate(rows).metrics["accuracy"]
            results[name] = [float(abs(theirs - ours).max()), accuracy, str(error)]


def short_names():
    """With the downloads replaced by the small files made above."""
    fetched = []

    def fetch(url, path):
        fetched.append(url.rpartition("/")[2])
        path.parent.mkdir(parents=True, exist_ok=True)
        own = root / ("ernie" if path.suffix == ".pdparams" else "ernie-tiny") / path.name
        path.write_bytes(own.read_bytes())

    paddlenlp_bridge._fetch = fetch
    paddlenlp_bridge.env.MODEL_HOME = str(root / "downloads")
    from nlpkit.engine.models.stored_model import StoredModel

    for name in ("ernie-tiny", "ernie-gen-base-en"):
        found = StoredModel(name)
        kinds = [found.backbone_class.__name__, type(found.tokenizer()).__name__]
        results[f"name {name}"] = [*kinds, found.config["hidden_size"], fetched[-1]]


for part in (infilling, generators, classifiers, tokenizers, exported, bridge, short_names):
    part()
(root / "results.json").write_text(json.dumps(results))
