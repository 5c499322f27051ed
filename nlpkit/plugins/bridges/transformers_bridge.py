"""transformers' models as backbones. nlpkit reads the weights, and no remote code is trusted."""

import inspect
import json
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.weights import refuse_mismatch
from nlpkit.plugins.bridges.bridge import Bridge
from nlpkit.plugins.bridges.tokenizer import BridgedTokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_LM_CLASSES = {
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
}
_LOWER = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _their_config(config: dict[str, Any]) -> Any:
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise NlpkitError(
            f"transformers has no '{config['model_type']}' model of its own, and nlpkit never "
            "runs a model's code."
        )
    return transformers.AutoConfig.for_model(**config)


def _position_offset(model: Any) -> int:
    """RoBERTa's kin count positions from after the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    pad = getattr(table, "padding_idx", None)
    return 0 if pad is None else int(pad) + 1


@cache
def _encoder_abilities(config_json: str) -> frozenset[str]:
    """Try a prefix mask, then repeated positions, on one random layer."""
    config = _their_config(json.loads(config_json))
    found = {"states", "masking"}
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        config.num_hidden_layers, config.vocab_size = 1, (config.pad_token_id or 0) + 8
        model = _LM_CLASSES["encoder"][type(config)](config).eval()
        ids = torch.tensor([[1, 2, 3], [1, 2, 4]]) + (config.pad_token_id or 0)
        mask = torch.full((2, 1, 3, 3), -1e9).triu(1)
        first, second = model(input_ids=ids, attention_mask=mask).logits
        if torch.allclose(first[:2], second[:2], atol=1e-6):
            found.add("source-to-target")
            if "position_ids" in inspect.signature(model.forward).parameters:
                positions = torch.tensor([[0, 1, 1]] * 2) + _position_offset(model)
                moved = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits
                found |= set() if torch.equal(moved[0], first) else {"infilling"}
    return frozenset(found)


class TransformersBridge(Bridge):
    tokenizer_name = "transformers"
    backend_name = "torch"

    @classmethod
    def family_of(cls, config: dict[str, Any]) -> str:
        theirs = _their_config(config)
        if theirs.is_encoder_decoder:
            return "encoder-decoder"
        masks, continues = (type(theirs) in _LM_CLASSES[name] for name in ("encoder", "decoder"))
        return "decoder" if continues and not masks else "encoder"

    @classmethod
    def abilities(cls, config: dict[str, Any]) -> frozenset[str]:
        family = cls.family_of(config)
        if type(_their_config(config)) not in _LM_CLASSES[family]:
            return frozenset({"states"})
        if family == "encoder":
            return _encoder_abilities(json.dumps(config, sort_keys=True))
        return frozenset({"states", "source-to-target"})

    def _build(self, checkpoint: Checkpoint, changes: Changes) -> None:
        config = _their_config(checkpoint.config)
        kind = (_LM_CLASSES[self.family] if changes.lm_head else modeling_auto.MODEL_MAPPING)[
            type(config)
        ]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(changes.random_seed or 0)
            model = self._load(kind, config, checkpoint) if checkpoint.weights else kind(config)
        self._model = model.to(self.backend.tensor(np.zeros(1)).device)
        self._head = model.get_output_embeddings() if changes.lm_head else None
        self.parameters = {k: v for k, v in model.named_parameters() if v.requires_grad}
        self.width = self._head.weight.shape[1] if self._head else config.hidden_size
        self._offset = _position_offset(model)
        self.max_positions = getattr(config, "max_position_embeddings", 4096) - self._offset
        if self._head:
            self._check_head()

    def _load(self, kind: Any, config: Any, checkpoint: Checkpoint) -> Any:
        weights = {
            name: torch.tensor(value if value.dtype.kind in "iub" else value.astype(np.float32))
            for name, value in checkpoint.weights.items()
        }
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # A pooler is never used, and a new language-model head can be trained.
        body = f"{model.base_model_prefix}." if model.base_model is not model else ""
        missing = sorted(k for k in report["missing_keys"] if k.startswith(body))
        refuse_mismatch(
            [f"{name} is missing" for name in missing if "pooler" not in name]
            + [f"{name} is {list(a)}, not {list(b)}" for name, a, b in report["mismatched_keys"]]
        )
        return model

    def _check_head(self) -> None:
        """States are taken from just before the output layer, so nothing may come after it."""
        ids = self.backend.tensor(np.array([[1, 2]]))
        more = {"decoder_input_ids": ids} if self.family == "encoder-decoder" else {}
        with self.backend.inference():
            self._model.eval()
            theirs = self._model(input_ids=ids, **more).logits[0, :, self._id_shift :]
            ours = self._logits(self._before_head(input_ids=ids, **more)[0][0])
        if not torch.allclose(theirs, ours, atol=1e-3):
            raise NlpkitError(
                "This model changes its logits in a way that the bridge can't follow."
            )

    def _before_head(self, **inputs: Tensor) -> tuple[Tensor, Any]:
        seen = []

        def capture(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:, :1],)

        assert self._head
        with self._head.register_forward_pre_hook(capture):
            output = self._model(**inputs)
        return seen[0], output

    def _in_precision(self) -> AbstractContextManager[None]:
        dtype = _LOWER.get(self.backend.precision)
        context: AbstractContextManager[None] = torch.autocast(
            self._model.device.type, dtype, enabled=dtype is not None
        )
        return context

    def _states(self, tokens: Tokens) -> Tensor:
        seed = self.backend.draw_seed()
        self._model.train(seed is not None)
        if seed is not None:
            torch.manual_seed(seed)
        with self._in_precision():
            if self.family == "encoder-decoder":
                return self._two_stacks(tokens)
            inputs, index, real = self._padded(tokens)
            if self.family == "encoder" and tokens.levels.any():
                mask = np.where(tokens.visibility(), np.float32(0), np.float32(-1e4))
                inputs["attention_mask"] = self.backend.tensor(mask[:, None])
                if (tokens.positions[index] != np.arange(index.shape[1]))[real].any():
                    positions = tokens.positions[index] + self._offset
                    inputs["position_ids"] = self.backend.tensor(positions)
            states = self._before_head(**inputs)[0] if self._head else self._model(**inputs)[0]
        return self._packed(states, real)

    def _two_stacks(self, tokens: Tokens) -> Tensor:
        is_source = tokens.levels == 0
        inputs, _, real = self._padded(tokens.where(is_source))
        if is_source.all():
            return self._packed(self._model.get_encoder()(**inputs)[0], real)
        target, _, real_target = self._padded(tokens.where(~is_source))
        states, output = self._before_head(**inputs, decoder_input_ids=target["input_ids"])
        memory = self._packed(output.encoder_last_hidden_state, real).float()
        both = torch.cat([memory, self._packed(states, real_target).float()])
        return self.backend.take(both, tokens.places_source_first)

    def logits(self, states: Tensor) -> Tensor:
        with self._in_precision():
            return self._logits(states)

    def _logits(self, states: Tensor) -> Tensor:
        assert self._head
        logits = self._head(states) + getattr(self._model, "final_logits_bias", 0)
        return logits[:, self._id_shift :].contiguous()

    def checkpoint(self) -> Checkpoint:
        weights = {k: self.backend.numpy(v) for k, v in self._model.state_dict().items()}
        return Checkpoint(self.config | {"architectures": [type(self._model).__name__]}, weights)


class TransformersTokenizer(BridgedTokenizer):
    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        except (OSError, ValueError, ImportError, TypeError) as error:
            raise NlpkitError(f"transformers can't read {folder}'s tokenizer: {error}") from error

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        encoded = self._theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise NlpkitError("This tokenizer gives no offsets. Use --tokenizer lossless.")
        return list(encoded["offset_mapping"])
