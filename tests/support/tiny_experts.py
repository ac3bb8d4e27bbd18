"""A small `nn.Experts` with random codes and varied scales, and its result in float64."""

import torch

from torch_fp4._testing import reference
from torch_fp4.nn import Experts

GPT_OSS_GATE = {"interleaved": True, "alpha": 1.702, "limit": 7.0, "up_shift": 1.0}
_SCALE_BYTES = {"nvfp4": (0x18, 0x30), "mxfp4": (122, 126)}


@torch.no_grad()
def random_experts(format, device, count=5, **options):
    experts = Experts(count, 64, 96, format=format, **options)
    for projection in (experts.gate_up, experts.down):
        projection.weight.random_(256)
        projection.weight_scale.random_(*_SCALE_BYTES[format])
        if format == "nvfp4":
            projection.weight_global_scale.uniform_(0.5, 1.5)
        if projection.bias is not None:
            projection.bias.normal_()
    return experts.to(device)


def random_inputs(tokens, device, dtype=torch.float32, count=5):
    """A token may choose an expert twice."""
    x, index = torch.randn(tokens, 64).to(dtype), torch.randint(count, (tokens, 3))
    return [each.to(device) for each in (x, index, torch.rand(tokens, 3).to(dtype))]


def exact_result(experts, x, index, weights, stacks=None):
    """`stacks` gives a projection other values than its own."""

    def project(projection, expert, x):
        values = reference.dequantize(
            projection.weight,
            projection.weight_scale,
            experts.format,
            projection.weight_global_scale,
        )
        values = (stacks or {}).get(projection, values)
        y = x @ values[expert].to(x.device).T
        return y if projection.bias is None else y + projection.bias[expert]

    total, limit = 0, experts.limit or torch.inf
    for expert in range(experts.num_experts):
        both = project(experts.gate_up, expert, x.double())
        gate, up = (both[:, ::2], both[:, 1::2]) if experts.interleaved else both.chunk(2, dim=1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        gated = (up + experts.up_shift) * gate * torch.sigmoid(experts.alpha * gate)
        share = (weights.double() * (index == expert)).sum(1, keepdim=True)
        total = total + share * project(experts.down, expert, gated)
    return total


def relative_error(actual, expected):
    """Of the worst row, so that one token sent astray shows."""
    error, size = (actual.double() - expected).norm(dim=-1), expected.double().norm(dim=-1)
    return float((error / size.maximum(size.mean())).max().detach())
