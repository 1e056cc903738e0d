"""Stand-ins for aten's variable-length attention kernels, which exist only for CUDA, with their limits.

As in FlashAttention, the backward pass trusts the output and the log-sum-exp that it is given.
"""

from itertools import pairwise

import torch


def _sequences(query, key, bounds, causal, scale, left, right):
    """For each sequence: its queries' rows, its keys' rows, and its masked scores [heads, queries, keys]."""
    cu_q, cu_k, max_q, max_k = bounds
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    for asking, asked in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        own, seen = slice(*asking), slice(*asked)
        scores = query[own].transpose(0, 1) @ key[seen].permute(1, 2, 0) * scale
        # The queries belong to the last keys.
        back = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
        ahead = 0 if causal else torch.inf if right in (None, -1) else right
        hidden = (back > (torch.inf if left in (None, -1) else left)) | (-back > ahead)
        yield own, seen, scores.masked_fill(hidden, -torch.inf)


def _widened(query, key, value):
    assert query.dtype == key.dtype == value.dtype
    assert all(states.stride(-1) == 1 for states in (query, key, value))
    groups = query.shape[1] // key.shape[1]
    return query.float(), key.float().repeat_interleave(groups, 1), value.float().repeat_interleave(groups, 1)


def _kept(scores, dropout, generator):
    return (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1


def _forward(query, key, value, bounds, causal, scale, reach=(None, None), dropout=0.0, seed=0):
    wide_query, wide_key, wide_value = _widened(query, key, value)
    outputs, sums, generator = [], [], torch.Generator().manual_seed(seed)
    for _, seen, scores in _sequences(wide_query, wide_key, bounds, causal, scale, *reach):
        weights = scores.softmax(2) * _kept(scores, dropout, generator)
        outputs.append((weights @ wide_value[seen].transpose(0, 1)).transpose(0, 1))
        sums.append(scores.logsumexp(2))
    return torch.cat(outputs).to(query.dtype), torch.cat(sums, 1)


def _backward(upstream, query, key, value, output, lse, bounds, causal, scale, reach=(None, None), dropout=0.0, seed=0):
    wide, generator = _widened(query, key, value), torch.Generator().manual_seed(seed)
    gradients = [torch.zeros_like(states) for states in wide]
    for own, seen, scores in _sequences(*wide[:2], bounds, causal, scale, *reach):
        weights, kept = (scores - lse[:, own, None]).exp(), _kept(scores, dropout, generator)
        above = upstream[own].float()
        expected = (above * output[own].float()).sum(2).T[:, :, None]
        slopes = weights * (torch.einsum("qhd,khd->hqk", above, wide[2][seen]) * kept - expected) * scale
        gradients[0][own] = torch.einsum("hqk,khd->qhd", slopes, wide[1][seen])
        gradients[1][seen] = torch.einsum("hqk,qhd->khd", slopes, wide[0][own])
        gradients[2][seen] = torch.einsum("hqk,qhd->khd", weights * kept, above)
    of_keys = (gradient.unflatten(1, (key.shape[1], -1)).sum(2) for gradient in gradients[1:])
    return tuple(gradient.to(query.dtype) for gradient in (gradients[0], *of_keys))


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert query.shape[2] == value.shape[2] <= 256
    assert query.shape[2] % 8 == 0
    reach = window.get("window_size_left"), window.get("window_size_right")
    state = torch.randint(2**31, (2,)) if dropout else torch.zeros(2, dtype=torch.long)
    results = _forward(query, key, value, (cu_q, cu_k, max_q, max_k), causal, scale, reach, dropout, int(state[0]))
    return *results, state, torch.zeros(()), torch.zeros(0)


def _flash_backward(upstream, query, key, value, output, lse, *arguments, scale, **window):
    *bounds, dropout, causal, state, _ = arguments
    assert lse.dtype == torch.float32
    assert lse.is_contiguous()
    assert upstream.dtype == output.dtype == query.dtype
    reach = window.get("window_size_left"), window.get("window_size_right")
    return _backward(upstream, query, key, value, output, lse, bounds, causal, scale, reach, dropout, int(state[0]))


def _efficient_forward(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, _=False, *, scale):
    assert query.shape[2] == key.shape[2]
    assert mask_type in (0, 2)
    output, lse = _forward(query[0], key[0], value[0], (cu_q, cu_k, max_q, max_k), mask_type == 2, scale)
    return output[None], lse, torch.zeros(()), torch.zeros(()), max_q, max_k


def _efficient_backward(upstream, query, key, value, bias, output, cu_q, cu_k, max_q, max_k, lse, *rest, scale):
    states = (each[0] for each in (upstream, query, key, value, output))
    gradients = _backward(*states, lse, (cu_q, cu_k, max_q, max_k), rest[3] == 2, scale)
    return *(gradient[None] for gradient in gradients), None


KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
}


def written_out(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """SDPA with its products in the dtype of its inputs, as a GPU's fused kernels have them."""
    if enable_gqa:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -1e30) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.dropout(scores.softmax(-1), dropout_p, True).to(value.dtype) @ value
