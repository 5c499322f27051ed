"""The post-LN Transformer encoder of BERT, ERNIE, RoBERTa, XLM-R and ELECTRA."""

from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from nlpkit.core.backbone import Backbone, Checkpoint, carry_over
from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.settings import describe
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.encoder_weights import (
    ACTIVATIONS,
    VOCABULARY_WEIGHTS,
    EncoderConfig,
    read_weights,
    write_weights,
)


class Encoder(Backbone):
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        layers: int | None = None,
        dropout: float | None = None,
        origins: Sequence[Sequence[int]] | None = None,
        lm_head: bool = True,
    ) -> None:
        try:
            config = EncoderConfig(**checkpoint.config)
        except ValidationError as error:
            raise NlpkitError(f"config.json can't be used: {describe(error)}") from error
        if config.hidden_act not in ACTIVATIONS:
            raise unknown_name("hidden_act", config.hidden_act, ACTIVATIONS)
        if layers is not None:
            if layers > config.num_hidden_layers:
                raise NlpkitError(
                    f"--layers is {layers}, but the backbone has {config.num_hidden_layers}."
                )
            config.num_hidden_layers = layers
        if dropout is not None:
            config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
        weights = read_weights(config, checkpoint.weights, lm_head)
        if origins is not None:
            config.vocab_size = len(origins)
            for name in weights.keys() & VOCABULARY_WEIGHTS:
                weights[name] = carry_over(weights[name], origins)

        self.config = config
        self.backend = backend
        self.parameters = {name: backend.parameter(weights.pop(name)) for name in list(weights)}
        self.width = config.hidden_size
        self.dropout = config.hidden_dropout_prob
        self.vocabulary_size = config.vocab_size
        self.max_positions = config.max_position_embeddings - config.first_position
        self.segment_count = config.type_vocab_size
        self._activation = ACTIVATIONS[config.hidden_act]

    def forward(self, tokens: Tokens, cache: Cache | None = None) -> Tensor:
        config, ops = self.config, self.backend
        plan = ops.plan_attention(tokens, config.num_attention_heads, cache)
        states = self._embed(tokens)
        for n in range(config.num_hidden_layers):
            qkv = self._linear(f"{n}.qkv", states)
            attended = ops.attention(qkv, plan, n, config.attention_probs_dropout_prob)
            update = self._dropout(self._linear(f"{n}.attention_out", attended))
            states = self._norm(f"{n}.attention_norm", update, states)
            expanded = self._linear(f"{n}.expand", states, self._activation)
            update = self._dropout(self._linear(f"{n}.contract", expanded))
            states = self._norm(f"{n}.output_norm", update, states)
        return states

    def logits(self, states: Tensor) -> Tensor:
        activation = self._activation if self.config.family == "bert" else "gelu"
        states = self._norm("head.norm", self._linear("head.transform", states, activation))
        output = self.parameters.get("head.output.weight", self.parameters["words.weight"])
        return self.backend.linear(states, output, self.parameters["head.output.bias"])

    def checkpoint(self) -> Checkpoint:
        weights = {name: self.backend.numpy(value) for name, value in self.parameters.items()}
        config = self.config.model_dump(exclude_none=True)
        return Checkpoint(config, write_weights(self.config, weights))

    def _embed(self, tokens: Tokens) -> Tensor:
        lookups = {
            "words": tokens.ids,
            "segments": tokens.segments,
            "positions": tokens.positions + self.config.first_position,
        }
        if self.config.use_task_id:
            lookups["tasks"] = np.zeros_like(tokens.ids)
        first, *rest = (
            self.backend.take(self.parameters[f"{name}.weight"], rows)
            for name, rows in lookups.items()
        )
        states = self._dropout(self._norm("embedding_norm", sum(rest, first)))
        if "embedding_projection.weight" in self.parameters:
            states = self.backend.float32(self._linear("embedding_projection", states))
        return states

    def _linear(self, name: str, x: Tensor, activation: str | None = None) -> Tensor:
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.backend.linear(x, weight, bias, activation)

    def _norm(self, name: str, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.backend.layer_norm(x, weight, bias, self.config.layer_norm_eps, residual)

    def _dropout(self, x: Tensor) -> Tensor:
        return self.backend.dropout(x, self.dropout)
