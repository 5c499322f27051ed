"""CPU stand-ins for CUDA's fused attention, under torch's own schemas and gradient formulas."""

from itertools import pairwise

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _weights(q, k, bias, rate, causal, scale, seed):
    """The attention weights, and dropout's factor for each."""
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return scores.softmax(-1), (draws >= rate) / (1 - rate)


def _forward(q, k, v, *options):
    weights, kept = _weights(q, k, *options)
    return ((weights * kept) @ v.float()).to(q.dtype)


def _backward(gradient, q, k, v, bias, rate, causal, scale, seed):
    weights, kept = _weights(q, k, bias, rate, causal, scale, seed)
    of_weights = gradient.float() @ v.float().mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scaled = of_scores * (scale or q.shape[-1] ** -0.5)
    parts = scaled @ k.float(), scaled.mT @ q.float(), (weights * kept).mT @ gradient.float()
    return [part.to(q.dtype) for part in (*parts, of_scores)]


def _seed(rate):
    return torch.randint(2**31, ()) if rate else torch.zeros((), dtype=torch.int64)


def _by_token(x):
    """CUDA's kernels lay [rows, heads, tokens, width] out token by token."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _masked(q, k, v, bias, _, rate=0.0, causal=False, *, scale=None):
    assert bias is None or bias.dtype == q.dtype
    seed = _seed(rate)
    attended = _by_token(_forward(q, k, v, bias, rate, causal, scale, seed))
    return attended, torch.empty(0), seed, seed.clone()


def _masked_backward(gradient, q, k, v, bias, _, __, seed, ___, rate, wanted, *causal, scale=None):
    *parts, of_bias = _backward(gradient, q, k, v, bias, rate, any(causal), scale, seed)
    return *map(_by_token, parts), of_bias if wanted[3] else None


def _spans(queries, keys, most_queries, most_keys):
    assert queries.dtype == keys.dtype == torch.int32
    bounds = (pairwise(map(int, x)) for x in (queries, keys))
    for own, seen in zip(*bounds, strict=True):
        assert own[1] - own[0] <= most_queries and seen[1] - seen[0] <= most_keys
        assert own[0] == own[1] or seen[0] < seen[1], "a query has no keys"
        yield slice(*own), slice(*seen)


def _flash(q, k, v, cu_q, cu_k, max_q, max_k, rate, causal, _, *, scale=None):
    """A token outside every sequence gets NaN, as CUDA leaves its memory as it was."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[2] % 8 == 0
    seed, attended = _seed(rate), q.new_full(q.shape, torch.nan)
    for n, (own, seen) in enumerate(_spans(cu_q, cu_k, max_q, max_k)):
        parts = (x.transpose(0, 1) for x in (q[own], k[seen], v[seen]))
        attended[own] = _forward(*parts, None, rate, causal, scale, seed + n).transpose(0, 1)
    return attended, torch.empty(0), seed, torch.empty(0), torch.empty(0)


def _flash_backward(gradient, q, k, v, _, __, *more, scale=None):
    *bounds, rate, causal, seed, _ = more
    results = [x.new_full(x.shape, torch.nan) for x in (q, k, v)]
    for n, (own, seen) in enumerate(_spans(*bounds)):
        parts = (x.transpose(0, 1) for x in (gradient[own], q[own], k[seen], v[seen]))
        found = _backward(*parts, None, rate, causal, scale, seed + n)
        for result, span, part in zip(results, (own, seen, seen), found, strict=False):
            result[span] = part.transpose(0, 1)
    return tuple(results)


_LIBRARY.impl("_scaled_dot_product_efficient_attention", _masked, "CPU")
_LIBRARY.impl("_scaled_dot_product_efficient_attention_backward", _masked_backward, "CPU")
_LIBRARY.impl("_flash_attention_forward", _flash, "CPU")
_LIBRARY.impl("_flash_attention_backward", _flash_backward, "CPU")


def scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, **options):
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = q.new_full(attn_mask.shape, -torch.inf).masked_fill_(attn_mask, 0)
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(q, k, v, attn_mask, True, dropout_p, **options)[0]
