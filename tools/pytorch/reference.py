"""The names that the PyTorch expressions of the op table may use."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

Pair = tuple[int, int]
DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CLOSEST_TARGET = 0.5


def _per_head(table: Tensor, time: int) -> Tensor:
    return table[..., :time, :].unsqueeze(-3)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = _per_head(cos, x.shape[2]), _per_head(sin, x.shape[2])
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope_i(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = _per_head(cos, x.shape[2]), _per_head(sin, x.shape[2])
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def rope_thd(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x.transpose(1, 2), cos, sin).transpose(1, 2)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def hard_sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own backward has 1/6 in single precision, even in f64."""
    return F.relu6(x + 3) / 6 if x.dtype == torch.float64 else F.hardsigmoid(x)


def dilated_avg_pool2d(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    channels = x.shape[1]
    sums = F.conv2d(x, x.new_ones(channels, 1, *kernel), None, stride, padding, dilation, channels)
    return sums / (kernel[0] * kernel[1])


def chain(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    for _ in range(4):
        x = F.softmax(F.silu(F.layer_norm(x, w.shape, w, b)), -1)
    return x


def dropout(x: Tensor, share: float, seed: int, draw: int = 0) -> Tensor:
    """With a mask after `manual_seed(seed)`: Philox4x32-10 of each group of four positions."""
    groups = np.arange(x.numel() // 4 + 1, dtype=np.uint64)
    counter, key = [groups, 0 * groups, 0 * groups + draw, 0 * groups], [seed % 2**32, seed >> 32]
    for _ in range(10):
        first, second = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [second[0] ^ counter[1] ^ key[0], second[1], first[0] ^ counter[3] ^ key[1], first[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    words = np.stack(counter, 1).flatten()[: x.numel()]
    return x * torch.from_numpy(words >= round(share * 2**32)).reshape(x.shape) / (1 - share)


def categorical_cross_entropy(p: Tensor, t: Tensor, reduction: str) -> Tensor:
    rows = -(t * p.clamp_min(1e-7).log()).sum(-1)
    return rows if reduction == "none" else rows.sum() if reduction == "sum" else rows.mean()


def cross_entropy(
    x: Tensor, t: Tensor, dim: int, weight: Tensor | None, smoothing: float, reduction: str
) -> Tensor:
    t = t.movedim(dim, 1) if t.is_floating_point() else t
    return F.cross_entropy(x.movedim(dim, 1), t, weight, reduction=reduction, label_smoothing=smoothing)


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    cap: float,
    bias: Tensor | None,
    window: Pair | None,
    share: float,
    seed: int,
) -> Tensor:
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    is_plain = mask is None and bias is None and window is None and cap == 1 and share == 0
    if is_plain and (queries == keys or not causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=group > 1)
    scores = q @ k.repeat_interleave(group, 1).mT * scale
    if cap != 1:
        scores = cap * torch.tanh(scores / cap)
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else (mask != 0).to(q.dtype).log())
    if bias is not None:
        scores = scores + bias
    if window is not None:
        band = q.new_ones(queries, keys).triu(keys - queries - window[0]).tril(keys - queries + window[1])
        scores = scores + band.log()
    if causal:
        scores = scores + q.new_ones(queries, keys).tril(keys - queries).log()
    blind = scores.amax(-1, keepdim=True).isneginf()
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if share > 0:
        weights = dropout(weights, share, seed)
    return weights @ v.repeat_interleave(group, 1)


def sdpa_of_sequences(lengths: list[int], q: Tensor, k: Tensor, v: Tensor, _: None, *options: Any) -> Tensor:
    """`sdpa` of the batch that pads each sequence on the right."""
    q, k, v = (
        torch.nn.utils.rnn.pad_sequence(list(x[0].transpose(0, 1).split(lengths)), True).transpose(1, 2)
        for x in (q, k, v)
    )
    is_token = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return sdpa(q, k, v, is_token[:, None, None], *options).transpose(1, 2)[is_token].transpose(0, 1)[None]


@functools.cache
def _padding(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For a padded batch: the token at each place, whether that is no padding, and the place of each token."""
    is_token = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    return is_token.flatten().cumsum(0) - 1, is_token, is_token.flatten().nonzero()[:, 0]


def padded_attention(lengths: list[int], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`sdpa_of_sequences` without options, on PyTorch's fused kernels."""
    tokens, is_token, places = _padding(tuple(lengths), q.device)
    q, k, v = (x[0].index_select(1, tokens).unflatten(1, is_token.shape).transpose(0, 1) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_token[:, None, None])
    return y.transpose(0, 1).flatten(1, 2).index_select(1, places)[None]


def _select(
    x: Tensor, cost: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool
) -> Tensor:
    """Takes the lowest cost of each window, by unfold, argmin and gather."""
    probe = torch.empty(1, 1, *x.shape[2:], device="meta")
    size = F.max_pool2d(probe, kernel, stride, padding, dilation, ceil).shape[2:]
    pads = []
    for axis in (1, 0):
        reach = (size[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        pads += [padding[axis], max(reach - padding[axis] - x.shape[2 + axis], 0)]

    def windows(values: Tensor, fill: float) -> Tensor:
        padded = F.pad(values, pads, value=fill) if any(pads) else values
        return F.unfold(padded, kernel, dilation, 0, stride).unflatten(1, (values.shape[1], -1))

    # An infinite cost must still beat the padding.
    cost = cost.clamp(max=torch.finfo(cost.dtype).max) if any(pads) else cost
    winners = windows(cost, torch.inf).argmin(2, keepdim=True).expand(-1, x.shape[1], -1, -1)
    return windows(x, 0).gather(2, winners).reshape(*x.shape[:2], *size)


def closest_to_target_pool2d(x: Tensor, *window: Any) -> Tensor:
    return _select(x, (_widened(x) - CLOSEST_TARGET).abs(), *window)


def min_channel_energy_conv2d(x: Tensor, *window: Any) -> Tensor:
    return _select(x, _widened(x).sum(1, keepdim=True), *window)


def _widened(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def masked_mean(x: Tensor, mask: Tensor, dim: int) -> Tensor:
    kept = (mask != 0).reshape(mask.shape + (1,) * (x.dim() - mask.dim()))
    return torch.where(kept, x, 0).sum(dim) / kept.sum(dim).clamp_min(1)


def focal(logits: Tensor, t: Tensor, alpha: float | None, gamma: float, reduction: str) -> Tensor:
    right = logits.sigmoid() * t + (1 - logits.sigmoid()) * (1 - t)
    terms = F.binary_cross_entropy_with_logits(logits, t, reduction="none") * (1 - right) ** gamma
    if alpha is not None:
        terms = terms * (alpha * t + (1 - alpha) * (1 - t))
    return terms if reduction == "none" else terms.sum() if reduction == "sum" else terms.mean()


def contrastive(anchors: Tensor, candidates: Tensor, scale: float, is_symmetric: bool) -> Tensor:
    scores = F.normalize(anchors) @ F.normalize(candidates).T * scale
    own = torch.arange(len(anchors), device=anchors.device)
    loss = F.cross_entropy(scores, own)
    return (loss + F.cross_entropy(scores[:, : len(anchors)].T, own)) / 2 if is_symmetric else loss


@functools.cache
def _recurrent_layer(is_gru: bool, features: int, hidden: int, is_bidirectional: bool) -> torch.nn.RNNBase:
    kind = torch.nn.GRU if is_gru else torch.nn.LSTM
    return kind(features, hidden, batch_first=True, bidirectional=is_bidirectional)


def rnn(
    x: Tensor, weights: list[Tensor], state: list[Tensor], has_lengths: bool, is_bidirectional: bool
) -> Tensor:
    """The outputs of PyTorch's layer, and given a state, its last states as further steps."""
    (batch, time, features), (width, hidden) = x.shape, weights[1].shape
    layer, sides = (
        _recurrent_layer(width == 3 * hidden, features, hidden, is_bidirectional),
        1 + is_bidirectional,
    )
    named = dict(zip((name for name, _ in layer.named_parameters()), weights * sides))
    initial = tuple(part.expand(sides, -1, -1).contiguous() for part in state)
    lengths = torch.tensor([(3 * at + 2) % time + 1 for at in range(batch)])
    given = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False) if has_lengths else x
    y, last = torch.func.functional_call(
        layer, named, (given, initial[0] if len(initial) == 1 else initial or None), tie_weights=False
    )
    if has_lengths:
        y = pad_packed_sequence(y, batch_first=True, total_length=time)[0]
    parts = last if isinstance(last, tuple) else (last,)
    return torch.cat([y, *(part.transpose(0, 1).reshape(batch, 1, -1) for part in parts)], 1) if state else y


def tanh_mlp(x: Tensor, *weights: Tensor) -> Tensor:
    for w, b in zip(weights[::2], weights[1::2]):
        x = (x @ w.T + b).tanh()
    return x.square().mean()


def transformer_blocks(x: Tensor, *weights: Tensor) -> Tensor:
    def norm(x: Tensor, gain: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain

    def softmax(x: Tensor) -> Tensor:
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    for first_gain, qkv, out, second_gain, up, down in (weights[:6], weights[6:]):
        parts = (norm(x, first_gain) @ qkv.T).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        x = x + (softmax(q @ k.mT * 0.125) @ v).transpose(1, 2).flatten(2) @ out.T
        x = x + F.gelu(norm(x, second_gain) @ up.T) @ down.T
    return x.square().mean()


def recurrence(x: Tensor, w: Tensor, u: Tensor) -> Tensor:
    """`unbind` is PyTorch's fast way: with `x[:, step]`, its backward is quadratic in the steps."""
    state, states = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        state = (step @ w.T + state @ u.T).tanh()
        states.append(state)
    return torch.stack(states, 1).square().mean()


def function(expression: str, names: list[str]) -> Any:
    """A row's expression, as a function of its inputs."""
    return eval(f"lambda {', '.join(names)}: {expression}", globals())
