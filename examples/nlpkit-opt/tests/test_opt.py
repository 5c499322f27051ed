import numpy as np
import pytest

import nlpkit
from nlpkit.core.tokens import Tokens
from nlpkit.testing import check_backbone, tiny_model

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 48}


def test_the_backbone():
    check_backbone("opt", **SIZES)


@pytest.mark.parametrize("tied", [True, False])
def test_its_logits_equal_those_of_transformers(tied, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    config = {"architectures": ["OPTForCausalLM"], "tie_word_embeddings": tied, **SIZES}
    folder = tiny_model(tmp_path / "opt", "opt", **config)
    exported = nlpkit.export(folder, "transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported)
    theirs.save_pretrained(folder)

    ids = [9, 20, 31, 8, 40]
    ours = nlpkit.load(folder, device="cpu", precision="fp32").task.backbone
    with ours.backend.inference(), torch.no_grad():
        logits = ours.backend.numpy(ours.logits(ours.forward(Tokens.bidirectional([ids]))))
        np.testing.assert_allclose(logits, theirs(torch.tensor([ids])).logits[0], atol=1e-4)
