"""The conformance check for backends: each operation against NumPy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Heads
from nlpkit.core.tokens import Array, Tokens
from nlpkit.testing.backbones import check_backbone
from nlpkit.testing.expecting import exact_backend, expect_alike

ACTIVATIONS: dict[str | None, Callable[[Array], Any]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


def check_backend(name: str, device: str = "cpu") -> None:
    ops, rng = exact_backend(name, device), np.random.default_rng(0)
    x, w, b, g = (rng.normal(size=shape).astype("f4") for shape in ((5, 6), (6, 6), 6, 6))
    tx, tw, tb, tg = map(ops.tensor, (x, w, b, g))
    rows = np.array([4, 0, 4, 1, 2])
    centred = x - x.mean(axis=1, keepdims=True)
    with ops.inference():
        cases = {
            f"linear with {kind}": (ops.linear(tx, tw, tb, kind), activation(x @ w.T + b))
            for kind, activation in ACTIVATIONS.items()
        } | {
            "add_linear": (ops.add_linear(tx, tx, tw, tb, 0.5), x + x @ w.T + b),
            "matmul": (ops.matmul(tx, tw, transpose_b=True), x @ w.T),
            "take": (ops.take(tx, rows), x[rows]),
            "concat": (ops.concat([tx, tw], axis=0), np.vstack([x, w])),
            "layer_norm": (
                ops.layer_norm(tx, tg, tb, 0),
                centred / x.std(1, keepdims=True) * g + b,
            ),
            "RMS norm": (
                ops.layer_norm(tx, tg, None, 0),
                x * (x**2).mean(1, keepdims=True) ** -0.5 * g,
            ),
            "softmax": (ops.softmax(tx), np.exp(_log_softmax(x))),
            "log_softmax": (ops.log_softmax(tx), _log_softmax(x)),
            "cross_entropy": (ops.cross_entropy(tx, rows), -_log_softmax(x)[np.arange(5), rows]),
            "log and exp": (ops.log(ops.exp(tx) + 1), np.logaddexp(x, 0)),
            "sum": (ops.sum(tx), x.sum(axis=1)),
            "max": (ops.max(tx, axis=0), x.max(axis=0)),
            "attention": _attention(ops, x),
        }
        for operation, (found, expected) in cases.items():
            expect_alike(ops.numpy(found), expected, f"{operation} equals NumPy's")
        wide = rng.normal(size=(3, 5000)).astype("f4")
        best = np.argsort(-wide, axis=1)[:, :3]
        expected = np.take_along_axis(wide, best, axis=1), best
        expect_alike(ops.top_k(ops.tensor(wide), 3), expected, "top_k equals NumPy's")
    _check_first_step(ops, x, w)
    for model_type in ("bert", "t5"):
        check_backbone(model_type, backends=[name], device=device)


def _attention(ops: Backend, qkv: Array) -> tuple[Any, Array]:
    """Two causal sequences of two and three tokens, and one head."""
    tokens = Tokens.bidirectional([[0, 0], [0, 0, 0]])
    tokens = replace(tokens, levels=tokens.positions, reaches=tokens.positions)
    queries, keys, values = np.split(qkv, 3, axis=1)
    sees = np.tri(5, dtype=bool) & (tokens.owners[:, None] == tokens.owners)
    weights = np.exp(_log_softmax(np.where(sees, 0.7 * queries @ keys.T, -np.inf)))
    plan = ops.plan_attention(tokens, Heads(1, 0.7))
    return ops.attention(ops.tensor(qkv), plan, 0), weights @ values


def _check_first_step(ops: Backend, x: Array, w: Array) -> None:
    """Adam's first step moves each weight by the rate, against its gradient's sign."""
    weight, gradient = ops.parameter(w), np.tile(x.sum(axis=0), (len(w), 1))
    optimizer = ops.optimizer([([weight], 0.5)], clip=0)
    with ops.training(0):
        optimizer.backward(ops.sum(ops.sum(ops.linear(ops.tensor(x), weight))))
    expect_alike(
        optimizer.step(0.1), float(np.linalg.norm(gradient)), "the gradient's norm is right"
    )
    expect_alike(ops.numpy(weight), 0.95 * w - 0.1 * np.sign(gradient), "the step is AdamW's")
