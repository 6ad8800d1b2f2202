"""The ops as fp64 loops over sequences and tokens. They share no code with the package."""

from itertools import pairwise

import torch


def spans(x, cu_seqlens):
    if cu_seqlens is None:
        return [(b, range(x.shape[1])) for b in range(x.shape[0])]
    return [(0, range(*ends)) for ends in pairwise(cu_seqlens.tolist())]


def assemble(rows, like):
    """Stack {(b, t): row}, with zeros where a token is missing."""
    batch, length = like.shape[:2]
    zero = like.new_zeros(like.shape[2:])
    flat = [rows.get((b, t), zero) for b in range(batch) for t in range(length)]
    return torch.stack(flat).view(like.shape) if flat else like * 0


def recurrence(q, k, v, g, beta=None, *, scale=None, state=None, mask=None, cu_seqlens=None):
    (H, K), (HV, V) = q.shape[2:], v.shape[2:]
    key_head = torch.arange(HV) // (HV // H)
    rows, finals = {}, []
    for n, (b, times) in enumerate(spans(q, cu_seqlens)):
        S = q.new_zeros(HV, K, V) if state is None else state[n]
        for t in times:
            if mask is not None and not mask[b, t]:
                continue
            key, value = k[b, t, key_head], v[b, t]
            S = S * g[b, t].exp().reshape(HV, -1, 1)
            if beta is not None:
                value = beta[b, t, :, None] * (value - torch.einsum("hkv,hk->hv", S, key))
            S = S + torch.einsum("hk,hv->hkv", key, value)
            rows[b, t] = torch.einsum("hkv,hk->hv", S, q[b, t, key_head])
        finals.append(S)
    return assemble(rows, v) * (K**-0.5 if scale is None else scale), torch.stack(finals)


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def ccq(q, k, strength, *, centered=True, steps=1, earlier_keys=None, mask=None, cu_seqlens=None):
    """Return q_clean and the final C, μ and t. `earlier_keys` is [N, tokens, H, K]."""
    rows, finals = {}, []
    for n, (b, times) in enumerate(spans(q, cu_seqlens)):
        keys = k.new_zeros(0, *k.shape[2:]) if earlier_keys is None else unit(earlier_keys[n])
        second, first, count = torch.einsum("thi,thj->hij", keys, keys), keys.sum(0), len(keys)
        for t in times:
            if mask is not None and not mask[b, t]:
                continue
            query, key = unit(q[b, t]), unit(k[b, t])
            second = second + torch.einsum("hi,hj->hij", key, key)
            first, count = first + key, count + 1
            covariance = second / count
            if centered:
                covariance = covariance - torch.einsum("hi,hj->hij", first, first) / count**2
            step = torch.eye(q.shape[-1]).to(q) - strength[b, t, :, None, None] * covariance
            rows[b, t] = (torch.linalg.matrix_power(step, steps) @ query[..., None])[..., 0]
        finals.append((second / max(count, 1), first / max(count, 1), torch.tensor(count)))
    return assemble(rows, q), *map(torch.stack, zip(*finals, strict=True))
