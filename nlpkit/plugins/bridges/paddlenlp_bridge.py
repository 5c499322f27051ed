"""PaddleNLP's models as backbones. nlpkit reads the weights, as Paddle's reader can run code."""

import json
from pathlib import Path
from typing import Any

# First, or PaddleNLP would import Paddle before it is set up.
from nlpkit.plugins.backends.paddle.importing import paddle

# isort: split
import numpy as np
import paddlenlp.transformers as library
from paddlenlp.utils import downloader, env, log

from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.weights import refuse_mismatch
from nlpkit.plugins.bridges.bridge import Bridge
from nlpkit.plugins.bridges.tokenizer import BridgedTokenizer
from nlpkit.plugins.tokenizers.ernie_tiny import ErnieTinyTokenizer
from nlpkit.plugins.tokenizers.files import ERNIE_TINY_PIECES

log.logger.disable()


def _classes(ending: str | tuple[str, ...]) -> dict[str, Any]:
    found = vars(library).items()
    return {name: kind for name, kind in found if name.endswith(ending) and isinstance(kind, type)}


def _knowing(name: str, ending: str | tuple[str, ...]) -> Any:
    """Of the classes whose names end so, the one with the most files to fetch for this model."""

    def files(kind: Any) -> int:
        resources = getattr(kind, "pretrained_resource_files_map", {}).values()
        return sum(name in urls for urls in resources) * ("pretrained" not in kind.__name__.lower())

    best = max(_classes(ending).values(), key=files)
    return best if files(best) else None


class PaddlenlpBridge(Bridge):
    tokenizer_name = "paddlenlp"
    backend_name = "paddle"

    @classmethod
    def locate(cls, name: str) -> Path | None:
        model, tokenizer = _knowing(name, ("Model", "ForGeneration")), _knowing(name, "Tokenizer")
        if model is None or tokenizer is None:
            return None
        folder = Path(env.MODEL_HOME) / "nlpkit" / name.replace("/", "--")
        if (folder / "config.json").exists():
            return folder
        for kind in (tokenizer, model):
            for resource, urls in kind.pretrained_resource_files_map.items():
                if url := urls.get(name):
                    _fetch(url, folder / kind.resource_files_names[resource])
        options = tokenizer.pretrained_init_configuration.get(name, {})
        options = options | {"tokenizer_class": tokenizer.__name__}
        (folder / "tokenizer_config.json").write_text(json.dumps(options))
        config = model.pretrained_init_configuration[name] | {"init_class": model.__name__}
        (folder / "config.json").write_text(json.dumps(config | {"paddlenlp_version": None}))
        return folder

    @classmethod
    def is_needed_for(cls, config: dict[str, Any]) -> bool:
        """Our own ERNIE is the same model, is faster, and can generate."""
        return bool(config["model_type"] != "ernie")

    @classmethod
    def family_of(cls, config: dict[str, Any]) -> str:
        names = " ".join(config.get("architectures") or [])
        is_causal = "CausalLM" in names or "LMHead" in names or "gpt" in config["model_type"]
        return "decoder" if is_causal else "encoder"

    @classmethod
    def abilities(cls, config: dict[str, Any]) -> frozenset[str]:
        return frozenset(() if config.get("is_encoder_decoder") else {"states"})

    def _build(self, checkpoint: Checkpoint, changes: Changes) -> None:
        stem = checkpoint.config["model_type"].replace("_", "").replace("-", "")
        kinds = [kind for name, kind in _classes("Model").items() if name.lower() == f"{stem}model"]
        if not kinds:
            raise NlpkitError(f"PaddleNLP has no '{checkpoint.config['model_type']}' model.")
        paddle.seed(changes.random_seed or 0)
        config = kinds[0].config_class(**checkpoint.config)
        self._model = model = kinds[0](config)
        self.parameters = {k: v for k, v in model.named_parameters() if not v.stop_gradient}
        self.width = config.hidden_size
        self.max_positions = getattr(config, "max_position_embeddings", 512)
        prefix = f"{model.base_model_prefix}."
        stored = {name.removeprefix(prefix): value for name, value in checkpoint.weights.items()}
        faults = []
        for name, tensor in model.state_dict().items() if stored else ():
            if name not in stored:
                is_needed = name in self.parameters and "pooler" not in name
                faults += [f"{name} is missing"] * is_needed
            elif list(stored[name].shape) != list(tensor.shape):
                faults.append(f"{name} is {list(stored[name].shape)}, not {list(tensor.shape)}")
            else:
                tensor.set_value(stored[name].astype(self.backend.numpy(tensor).dtype))
        refuse_mismatch(faults)

    def _states(self, tokens: Tokens) -> Tensor:
        if (seed := self.backend.draw_seed()) is None:
            self._model.eval()
        else:
            self._model.train()
            paddle.seed(seed)
        inputs, _, real = self._padded(tokens)
        output = self._model(**inputs)
        return self._packed(output if isinstance(output, paddle.Tensor) else output[0], real)

    def logits(self, states: Tensor) -> Tensor:
        raise NlpkitError("The paddlenlp bridge doesn't generate.")

    def checkpoint(self) -> Checkpoint:
        weights = {k: np.array(self.backend.numpy(v)) for k, v in self._model.state_dict().items()}
        return Checkpoint(self.config, weights, transposed=True)


def _fetch(url: str, path: Path) -> None:
    if not path.exists():
        try:
            Path(downloader.get_path_from_url(url, str(path.parent))).replace(path)
        except (OSError, RuntimeError) as error:
            raise NlpkitError(
                f"Can't fetch {url}: {error}. Check the network, or download the model and give "
                "its folder."
            ) from error


class PaddlenlpTokenizer(BridgedTokenizer):
    @classmethod
    def load(cls, folder: Path) -> Any:
        if (folder / ERNIE_TINY_PIECES).exists():  # PaddleNLP would run its dictionary's pickle
            return ErnieTinyTokenizer.load(folder)
        try:
            return cls(library.AutoTokenizer.from_pretrained(str(folder)))
        except (OSError, ValueError, RuntimeError, ImportError, TypeError) as error:
            raise NlpkitError(f"PaddleNLP can't read {folder}'s tokenizer: {error}") from error

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        return list(self._theirs.get_offset_mapping(text))
