"""A decoding step's attention against float64: torch's ops on the CPU, the kernel on a GPU."""

import random

import pytest
import torch

pytest.importorskip("transformers")

from torch_fp4.integrations._transformers.generation.attention import LayerCache, Settings, attend


def draw(seed, device, **fixed):
    """The arguments of `attend`."""
    choose = random.Random(seed).choice
    sizes = {
        "dtype": choose([torch.bfloat16, torch.float16]) if device == "cuda" else torch.float32,
        "batch": choose([1, 1, 2, 5, 20]),
        "key_heads": choose([1, 2, 8]),
        "group": choose([1, 2, 4, 7, 8, 16, 19]),
        "size": choose([64, 128, 256]),
        "slot": choose([0, 1, 15, 16, 63, 127, 128, 200, 400, 1300]),
    }
    dtype, batch, key_heads, group, size, slot = (sizes | fixed).values()
    capacity, step = slot + choose([1, 2, 500]), min(slot, choose([0, 3, 300]))

    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    widths = [key_heads * size * count for count in (group, 1, 1)]
    q, k, v = normal(batch, sum(widths)).split(widths, dim=1)
    angles = 6 * torch.rand(batch, 2, size // 2, device=device)
    keys, values = (normal(batch, key_heads, capacity, size) for _ in range(2))
    if device == "cuda":  # the kernel must not read past the new slot
        keys[:, :, slot:], values[:, :, slot:] = torch.nan, torch.nan
    mask = torch.rand(batch, capacity, device=device) < 0.7
    mask[0, : slot * 2 // 3], mask[:, slot] = False, True
    index = torch.tensor([step], dtype=torch.int32, device=device)
    cache = LayerCache(keys, values, choose([None, mask]), slot - step, index)
    settings = Settings(
        choose([1, 3]) * size**-0.5,
        choose([0, 0, 1, 20, 128, 700]),
        choose([0.0, 4.0]),
        choose([None, 3 * normal(key_heads * group)]),
        *choose([(), (normal(size), normal(size), 0.1, choose([0.0, 1.0]))]),
    )
    return q, k, v, torch.cat([angles.cos(), angles.sin()], dim=-1), cache, settings


def exact_head(x, norm, rotation, settings):
    """[batch, heads, size], with the rotation as a complex product."""
    x = x.double().unflatten(1, (-1, rotation.shape[1]))
    if norm is not None:
        x = x / (x.square().mean(-1, keepdim=True) + settings.eps).sqrt()
        x = x * (norm.double() + settings.norm_shift)
    turned = (
        torch.complex(*x.chunk(2, -1)) * torch.complex(*rotation.double().chunk(2, -1))[:, None]
    )
    return torch.cat([turned.real, turned.imag], dim=-1)


def check(q, k, v, rotation, cache, settings):
    slot, unit = cache.held + int(cache.step), max(torch.finfo(q.dtype).eps, 1e-5)
    expected_keys, expected_values = cache.keys.double(), cache.values.double()
    expected_keys[:, :, slot] = exact_head(k, settings.k_norm, rotation[:, 1], settings)
    expected_values[:, :, slot] = v.view_as(expected_values[:, :, slot])
    actual = attend(q, k, v, rotation, cache, settings)
    close = {"rtol": unit, "atol": 1e-5, "equal_nan": True}
    torch.testing.assert_close(cache.keys.double(), expected_keys, **close)
    torch.testing.assert_close(
        cache.values.double(), expected_values, rtol=0, atol=0, equal_nan=True
    )

    seen = slice(max(0, slot + 1 - settings.window) if settings.window else 0, slot + 1)
    keys, values = cache.keys[:, :, seen].double(), cache.values[:, :, seen].double()
    queries = exact_head(q, settings.q_norm, rotation[:, 0], settings).to(q.dtype).double()
    scores = settings.scale * queries.unflatten(1, (keys.shape[1], -1)) @ keys.mT
    if settings.softcap:
        scores = settings.softcap * (scores / settings.softcap).tanh()
    weights = scores.exp() * (1 if cache.mask is None else cache.mask[:, None, None, seen])
    total = weights.sum(-1, keepdim=True)
    if settings.sinks is not None:
        total = total + settings.sinks.double().exp().view(keys.shape[1], -1, 1)
    # The weights and the result are each rounded once, and a query may round the other way.
    error = (actual - (weights / total @ values).flatten(1)).abs()
    bound = 4 * unit * (weights / total @ values.abs()).flatten(1) + 1e-6
    assert (error <= bound).all(), (error / bound).max()


@pytest.mark.examples(40)
def test_random_layers(seed, examples, device):
    small = {} if device == "cuda" else {"batch": 2, "key_heads": 2}
    for example in range(examples):
        check(*draw(seed * examples + example, device, **small))


@pytest.mark.cuda
@pytest.mark.parametrize(("key_heads", "slot"), [(8, 4096), (1, 40_000)])
def test_long_caches(key_heads, slot):
    for seed in range(6):
        *arguments, settings = draw(seed, "cuda", batch=1, key_heads=key_heads, slot=slot)
        check(*arguments, settings._replace(window=0))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda cache: cache._replace(held=10**6), "held must be below"),
        (lambda cache: cache._replace(values=cache.values[:, :, 1:]), "values must be bfloat16 "),
        (lambda cache: cache._replace(step=cache.step.long()), r"step must be int32 \[1\]"),
        (lambda cache: cache, "runs only on NVIDIA GPUs"),
    ],
)
def test_the_op_refuses_what_the_kernel_could_not_read(change, words):
    *arguments, cache, settings = draw(0, "cpu", dtype=torch.bfloat16, batch=1, slot=5)
    with pytest.raises(ValueError, match=words):
        torch.ops.fp4._attend(*arguments, *change(cache), *settings)
