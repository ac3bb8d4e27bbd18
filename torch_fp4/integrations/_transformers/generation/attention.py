"""One new token's attention: the norm and rotation of q and k, the cache's write, and the sum.

csrc/cuda/sm80/attention.cu does it all in one or two launches. What that kernel does not serve
takes torch's ops, which read the whole of the cache's room.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4 import _native, ops

_KERNEL_DTYPES = (torch.bfloat16, torch.float16)
_KERNEL_HEAD_SIZES = (64, 128, 256)
_HAS_KERNEL = not _native.build_info().is_hip

ops.library.define(
    "_attend(Tensor q, Tensor k, Tensor v, Tensor rotation, "
    "Tensor(a!) keys, Tensor(b!) values, Tensor? mask, int held, Tensor step, "
    "float scale, int window, float softcap, Tensor? sinks, "
    "Tensor? q_norm, Tensor? k_norm, float eps, float norm_shift) -> Tensor"
)


class LayerCache(NamedTuple):
    """The new token goes to slot `held + step`."""

    keys: Tensor  # [batch, key heads, slots, head size]
    values: Tensor
    mask: Tensor | None  # bool [batch, slots], false for padding
    held: int
    step: Tensor  # int32 [1]


class Settings(NamedTuple):
    scale: float
    window: int = 0  # in slots, the new one included; zero for all
    softcap: float = 0.0  # zero for none
    sinks: Tensor | None = None  # for each head, the score of a slot whose value is zero
    q_norm: Tensor | None = None  # the weights of an RMS norm of each head
    k_norm: Tensor | None = None
    eps: float = 0.0
    norm_shift: float = 0.0  # is added to those weights


def attend(
    q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, cache: LayerCache, settings: Settings
) -> Tensor:
    """q, k, v and the result are [batch, heads * head size].

    `rotation` is float32 [batch, 2, head size]: for q and for k, the cosines and then the sines.
    """
    is_served = q.dtype in _KERNEL_DTYPES and cache.keys.shape[-1] in _KERNEL_HEAD_SIZES
    if not (_HAS_KERNEL and q.is_cuda and is_served):
        return _attend_in_torch(q, k, v, rotation, cache, settings)
    result: Tensor = torch.ops.fp4._attend.default(q, k, v, rotation, *cache, *settings)
    return result


def _attend_in_torch(
    q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, cache: LayerCache, settings: Settings
) -> Tensor:
    batch, key_heads, capacity, size = cache.keys.shape
    # The heads that share a key head become its rows, so the cache is read once.
    q, k, v = (x.reshape(batch, key_heads, -1, size) for x in (q, k, v))
    q = _transform(q, settings.q_norm, rotation[:, 0], settings)
    k = _transform(k, settings.k_norm, rotation[:, 1], settings)
    slot = cache.step.long() + cache.held
    cache.keys.index_copy_(2, slot, k)
    cache.values.index_copy_(2, slot, v)

    age = slot - torch.arange(capacity, device=q.device)
    is_seen = (age >= 0) & (age < (settings.window or capacity))
    if cache.mask is not None:
        is_seen = is_seen & cache.mask[:, None, None]
    scores = (q @ cache.keys.mT).float() * settings.scale
    if settings.softcap:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores.where(is_seen, -torch.inf)
    if settings.sinks is not None:
        sinks = settings.sinks.view(key_heads, -1, 1).expand(batch, -1, -1, -1)
        scores = torch.cat([scores, sinks], dim=-1)
    return (scores.softmax(-1)[..., :capacity].to(v.dtype) @ cache.values).flatten(1)


def _transform(x: Tensor, norm: Tensor | None, rotation: Tensor, settings: Settings) -> Tensor:
    wide = x.float()
    if norm is not None:
        wide = F.rms_norm(wide, norm.shape, norm.float() + settings.norm_shift, settings.eps)
    (low, high), (cos, sin) = wide.chunk(2, dim=-1), rotation[:, None, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
