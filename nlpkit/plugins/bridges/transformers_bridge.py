"""transformers' models as backbones. nlpkit reads the weights, and no remote code is trusted."""

import inspect
import json
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from nlpkit.core.backbone import Changes, Checkpoint, Weights
from nlpkit.core.backend import Cache, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backbones.weights import refuse_mismatch
from nlpkit.plugins.bridges.bridge import Bridge, ReplayCache
from nlpkit.plugins.bridges.tokenizer import BridgedTokenizer
from nlpkit.plugins.bridges.transformers_cache import KeyValueCache
from nlpkit.plugins.tokenizers.markers import has_chat_template
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_LM_CLASSES = {
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
}
_HEAD_CLASSES = {
    "classify": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "tag": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}
_LOWER = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _their_config(config: dict[str, Any]) -> Any:
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise NlpkitError(
            f"transformers has no '{config['model_type']}' model of its own, and nlpkit never "
            "runs a model's code. If a plugin carries that architecture, install it."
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

    def cache(self, rows: int) -> Cache:
        if not self._caches_alike:
            return super().cache(rows)
        return KeyValueCache(self.backend, rows, self.family == "decoder")

    @cached_property
    def _caches_alike(self) -> bool:
        """Whether padding, cropping and reordering this model's cache leave its states the same.

        A recurrent state, for one, can't be cropped. Such a model runs all its tokens again.
        """
        if self.family == "encoder" or not self._head:
            return False
        is_decoder, results = self.family == "decoder", []
        with suppress(Exception), self.backend.inference():
            for own in (KeyValueCache(self.backend, 2, is_decoder), ReplayCache(2, is_decoder)):
                sources = Tokens.bidirectional([[5, 6, 7, 8], [9]])
                first = _following([[5], [6]], sources.lengths * is_decoder)
                self.forward(Tokens.join(sources, first), own)
                own.lengths = sources.lengths * is_decoder + 1
                self.forward(_following([[7, 8, 9], [9, 8, 7]], own.lengths), own)
                own.lengths = own.lengths + np.array([1, 2])
                own.select(np.array([1, 0, 1]))
                results.append(self.forward(_following([[5], [6], [7]], own.lengths), own))
            tolerance = 1e-3 if self.backend.precision == "fp32" else 0.03
            return bool((results[0] - results[1]).norm() <= tolerance * results[1].norm())
        return False

    def _cached_states(self, tokens: Tokens, cache: ReplayCache, wanted: Array) -> Tensor:
        if not isinstance(cache, KeyValueCache):
            return super()._cached_states(tokens, cache, wanted)
        ops, is_source = self.backend, (tokens.levels == 0) & (self.family == "encoder-decoder")
        target = tokens.where(~is_source)
        index, real, start = cache.table(target)
        pad = self.config.get("pad_token_id") or 0
        ids = ops.tensor(np.where(real, target.ids[index] + self._id_shift, pad)[:, start:])
        inputs = {
            "past_key_values": self._new_past() if cache.past is None else cache.past,
            "use_cache": True,
        }
        states, cells = [], np.zeros(len(tokens.ids), np.int64)
        cells[np.flatnonzero(~is_source)[index[:, start:][real[:, start:]]]] = np.flatnonzero(
            real[:, start:]
        )
        self._model.eval()
        with self._in_precision():
            if self.family == "decoder":
                inputs |= {"input_ids": ids, "attention_mask": ops.tensor(real.astype(np.int64))}
                if "position_ids" in inspect.signature(self._model.forward).parameters:
                    inputs["position_ids"] = ops.tensor(
                        target.positions[index[:, start:]] + self._offset
                    )
            else:
                if not cache.memory:
                    source, _, is_read = self._padded(tokens.where(is_source))
                    states = [self._model.get_encoder()(**source)[0]]
                    cache.memory = {"states": states[0], "mask": source["attention_mask"]}
                    cells[is_source] = real.size + np.flatnonzero(is_read)
                inputs |= {"decoder_input_ids": ids, "attention_mask": cache.memory["mask"]}
                inputs["encoder_outputs"] = (cache.memory["states"],)
            found, _ = self._before_head(**inputs)
        cache.past = inputs["past_key_values"]
        return ops.take(
            torch.cat([x.flatten(0, 1).float() for x in (found, *states)]), cells[wanted]
        )

    def _new_past(self) -> Any:
        """With no config, every layer keeps all its keys, so that it can be cropped."""
        if self.family == "decoder":
            return transformers.DynamicCache()
        return transformers.EncoderDecoderCache(
            transformers.DynamicCache(), transformers.DynamicCache()
        )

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

    def export(self, head: str, peer: str, task_weights: Weights | None = None) -> Checkpoint:
        if peer == "paddlenlp":
            raise NlpkitError("A model of transformers is exported to it, and not to PaddleNLP.")
        model = self._model if head == "lm" else self._model.base_model
        if head in _HEAD_CLASSES:
            model = self._with_head(head, task_weights or {})
        weights = {k: self.backend.numpy(v) for k, v in model.state_dict().items()}
        config = self.config | {"architectures": [type(model).__name__]}
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
        return self._unshifted(Checkpoint(config, weights))

    def _with_head(self, head: str, task_weights: Weights) -> Any:
        """transformers' classifier or tagger with the task's layers, if it computes the same."""
        ours = {name: torch.tensor(value) for name, value in task_weights.items()}
        with suppress(KeyError, ValueError, RuntimeError), torch.no_grad():
            config = _their_config(self.config)
            config.num_labels = len(ours["classifier.bias"])
            model = _HEAD_CLASSES[head][type(config)](config).eval()
            model.base_model.load_state_dict(self._model.base_model.state_dict(), strict=False)
            names = ["pool", "classifier"] if head == "classify" else ["classifier"]
            layers = [own for own in model.modules() if isinstance(own, torch.nn.Linear)]
            for name, layer in zip(names, layers[-len(names) :], strict=True):
                layer.load_state_dict({part: ours[f"{name}.{part}"] for part in ("weight", "bias")})
            tokens = Tokens.bidirectional([[5, 6, 7]])
            states = self.forward(tokens).cpu()
            if head == "classify":
                states = layers[-2](states[:1]).tanh()
            theirs = model(torch.tensor(tokens.ids[None]) + self._id_shift).logits
            if torch.allclose(theirs.flatten(), layers[-1](states).flatten(), atol=1e-4):
                return model
        raise NlpkitError(
            f"transformers' head for {self.config['model_type']} differs from the one that nlpkit "
            "trained, so it can't be exported. Use it with nlpkit.load, or serve it."
        )


def _following(ids: list[list[int]], first_positions: Array) -> Tokens:
    """Causal target tokens."""
    flow = Tokens.bidirectional(ids)
    positions = flow.positions + first_positions.repeat(flow.lengths)
    return replace(flow, positions=positions, levels=flow.positions + 1, reaches=flow.positions + 1)


class TransformersTokenizer(BridgedTokenizer):
    @classmethod
    def load(cls, folder: Path) -> Any:
        if has_chat_template(folder) and (folder / "tokenizer.json").exists():
            return PretrainedTokenizer.load(folder)  # which keeps a template's markers from text
        try:
            return cls(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        except (OSError, ValueError, ImportError, TypeError) as error:
            raise NlpkitError(f"transformers can't read {folder}'s tokenizer: {error}") from error

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        encoded = self._theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise NlpkitError("This tokenizer gives no offsets. Use --tokenizer lossless.")
        return list(encoded["offset_mapping"])
