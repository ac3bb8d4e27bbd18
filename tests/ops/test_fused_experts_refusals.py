"""Bad calls of `fp4::experts`: every kernel must refuse each in the same words."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_fp4  # noqa: F401

U8 = torch.uint8
# NVFP4 with 3 tokens, 2 of 4 experts, H = 64 and I = 32; tensors as shapes and dtypes.
GOOD = {
    "x": ((3, 64), torch.bfloat16),
    "top_k_index": ((3, 2), torch.int64),
    "top_k_weights": ((3, 2), torch.float32),
    "gate_up": ((4, 64, 32), U8),
    "gate_up_scale": ((4, 64, 4), U8),
    "down": ((4, 64, 16), U8),
    "down_scale": ((4, 64, 2), U8),
}
NO_GATE = {"activation": "relu2", "gate_up": ((4, 32, 32), U8), "gate_up_scale": ((4, 32, 4), U8)}
REFUSALS = {
    "x must be bfloat16, float16 or float32, got uint8": {"x": ((3, 64), U8)},
    "x must have shape [T, H], got shape [64]": {"x": ((64,), torch.float16)},
    "top_k_index must be int32 or int64, got int16": {"top_k_index": ((3, 2), torch.int16)},
    "top_k_index must have shape [T, k] to match x of shape [3, 64], got shape [2, 2]": {
        "top_k_index": ((2, 2), torch.int32)
    },
    "top_k_weights must have shape [3, 2], got shape [3]": {"top_k_weights": ((3,), torch.half)},
    "top_k_weights must be bfloat16, float16 or float32, got int64": {
        "top_k_weights": ((3, 2), torch.int64)
    },
    "activation must be 'swiglu', 'geglu', 'geglu_tanh' or 'relu2', got 'silu'": {
        "activation": "silu"
    },
    "down must be uint8 or float4_e2m1fn_x2, got int8": {"down": ((4, 64, 16), torch.int8)},
    "down must have shape [E, H, I/2] to match x of shape [3, 64], got shape [64, 16]": {
        "down": ((64, 16), U8)
    },
    "gate_up must have shape [E, 2I, H/2] to match down of shape [4, 64, 16], "
    "got shape [5, 64, 32]": {"gate_up": ((5, 64, 32), U8)},
    "gate_up must have shape [E, I, H/2] to match down of shape [4, 64, 16], "
    "got shape [4, 64, 32]": {"activation": "relu2"},
    "gate_up_scale must have shape [4, 64, 2] for mxfp4, got shape [4, 64, 4]": {"format": "mxfp4"},
    "down must be nvfp4 as gate_up is, got scales for mxfp4": {"down_scale": ((4, 64, 1), U8)},
    "down_global_scale must be float32, got float16": {"down_global_scale": ((), torch.float16)},
    "gate_up_bias must have shape [64] or [4, 64], got shape [32]": {
        "gate_up_bias": ((32,), torch.float32)
    },
    "alpha, limit and up_shift must have their defaults unless activation is 'swiglu'": {
        "activation": "geglu",
        "limit": 7.0,
    },
    "interleaved must be False for 'relu2', which has no gate, got True": {
        **NO_GATE,
        "interleaved": True,
    },
    "limit must be above 0 or None, got 0": {"limit": 0.0},
    "precision must be 'exact' or 'fp8', got 'FP8'": {"precision": "FP8"},
    "out_dtype must be bfloat16, float16 or float32, got float64": {"out_dtype": torch.float64},
}


def arguments(changes):
    return {
        name: torch.zeros(value[0], dtype=value[1]) if isinstance(value, tuple) else value
        for name, value in (GOOD | changes).items()
    }


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize(
    "kernel", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), "fake", "meta"]
)
def test_refusal(kernel, message):
    mode = FakeTensorMode() if kernel == "fake" else torch.device(kernel)
    with mode, pytest.raises(ValueError, match="must") as refusal:
        torch.ops.fp4.experts(**arguments(REFUSALS[message]))
    assert str(refusal.value) == message


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_indices_left_on_the_host(other):
    with torch.device(other):
        moved = arguments({})
    with pytest.raises(ValueError, match=f"^top_k_index must be on the device of x, {other}, got"):
        torch.ops.fp4.experts(**moved | {"top_k_index": arguments({})["top_k_index"]})
