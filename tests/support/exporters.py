"""Writes tiny checkpoints as each exporter does, and gives their float twins.

It uses nothing of torch_fp4, so it cannot share a wrong name or formula with the loader.
"""

import functools
import inspect
import json
import re

import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
PROJECTION = re.compile(r".*\.(\w+_proj|w\d)\.weight")
STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:llm_compressor",
    "bits": 4,
    "data_type": "mx_fp",
    "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}},
}


def draw(shape, format, high_nibble_first=False):
    """Random codes and scales for [..., out, in], and the values that they stand for."""
    nibbles = torch.randint(16, shape)
    first, second = nibbles[..., 0::2], nibbles[..., 1::2]
    codes = first * 16 + second if high_nibble_first else first + second * 16
    block = 16 if format == "nvfp4" else 32
    blocks = (*shape[:-1], shape[-1] // block)
    if format == "nvfp4":
        scale = torch.randint(0x50, 0x68, blocks).byte().view(torch.float8_e4m3fn)
        global_scale = torch.empty(()).uniform_(1e-3, 3e-3)
        factors = scale.double() * global_scale.double()
    else:
        scale, global_scale = torch.randint(121, 125, blocks).byte(), None
        factors = 2.0 ** (scale.double() - 127)
    values = E2M1[nibbles] * factors.repeat_interleave(block, dim=-1)
    return codes.byte(), scale, global_scale, values.float()


def modelopt(name, shape, format, high_nibble_first=False):
    is_stack = len(shape) == 3
    oriented = (shape[0], shape[2], shape[1]) if is_stack else shape
    codes, scale, global_scale, values = draw(oriented, format, high_nibble_first)
    if is_stack:
        codes, scale, values = (each.mT.contiguous() for each in (codes, scale, values))
    prefix = f"{name}_" if is_stack else name.removesuffix("weight")
    tensors = {name: codes, f"{prefix}weight_scale": scale}
    if format == "nvfp4":
        tensors[f"{prefix}weight_scale_2"] = global_scale
        tensors[f"{prefix}input_scale"] = torch.tensor(0.25)
    return tensors, values


@functools.wraps(modelopt)
def awq(name, shape, format):
    tensors, values = modelopt(name, shape, format)
    factors = torch.empty(shape[1]).uniform_(0.5, 2).bfloat16()
    return tensors | {name.removesuffix("weight") + "pre_quant_scale": factors}, values * factors


def compressed_tensors(name, shape, format):
    codes, scale, global_scale, values = draw(shape, format)
    layer = name.removesuffix(".weight")
    tensors = {f"{layer}.weight_packed": codes, f"{layer}.weight_scale": scale}
    if format == "nvfp4":
        tensors[f"{layer}.weight_global_scale"] = 1 / global_scale.reshape(1)
        tensors[f"{layer}.input_global_scale"] = torch.tensor([4.0])
    return tensors, values


def quark(name, shape, format):
    codes, scale, _, values = draw(shape, format)
    return {name: codes, f"{name}_scale": scale}, values


def gpt_oss(name, shape, format):
    codes, scale, _, values = draw((shape[0], shape[2], shape[1]), format)
    blocks = codes.reshape(*scale.shape, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": scale}, values.mT.contiguous()


def fp8(name, shape, format, scale_name="weight_scale"):
    """Scales are for the "tensor", each "channel", each "block", or are powers of two."""
    codes = (torch.randint(0x7F, shape) + 0x80 * torch.randint(2, shape)).byte()
    codes = codes.view(torch.float8_e4m3fn)
    blocks = {"tensor": shape, "channel": (1, shape[1]), "mx": (1, 32)}.get(format, (128, 128))
    rows, columns = (torch.arange(size) // each for size, each in zip(shape, blocks, strict=True))
    counts = (int(rows[-1]) + 1, int(columns[-1]) + 1)
    if format in ("mx", "e8m0 block"):
        scale = torch.randint(116, 119, counts).byte()
        factors = 2.0 ** (scale.double() - 127)
    else:
        scale = torch.empty(counts).uniform_(1e-3, 3e-3)
        factors = scale.double()
    values = codes.double() * factors[rows][:, columns]
    scale = scale.reshape(()) if format == "tensor" else scale
    return {name: codes, name.removesuffix("weight") + scale_name: scale}, values.float()


def beside_fp8(exporter, scaling, layers="self_attn", **options):
    """An exporter that writes these layers in FP8."""

    @functools.wraps(exporter)
    def mixed(name, shape, format):
        if re.search(layers, name):
            return fp8(name, shape, scaling, **options)
        return exporter(name, shape, format)

    return mixed


def settings_of(exporter, format):
    return {
        modelopt: {"quant_method": "modelopt", "quant_algo": format.upper()},
        compressed_tensors: {
            "quant_method": "compressed-tensors",
            "format": f"{format}-pack-quantized",
        },
        quark: {
            "quant_method": "quark",
            "global_quant_config": {"weight": {"dtype": "fp4", "scale_format": "e8m0"}},
        },
        gpt_oss: {"quant_method": "mxfp4"},
        fp8: {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    }[inspect.unwrap(exporter)]


def export(model, folder, exporter, format, *, only=".", layers=PROJECTION, **options):
    """Writes a checkpoint of the model's architecture, and returns its twin."""
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stored = dict(floats)
    for name, weight in floats.items():
        is_layer = layers.fullmatch(name) and exporter is not gpt_oss
        if (is_layer or STACK.fullmatch(name)) and re.search(only, name):
            del stored[name]
            tensors, floats[name] = exporter(name, weight.shape, format, **options)
            stored |= tensors
    twin = type(model).from_pretrained(None, config=model.config, state_dict=floats)
    save_file(stored, path)
    relabel(folder, settings_of(exporter, format))
    return twin


def relabel(folder, settings):
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))


def keep_settings_apart(folder, **more):
    """As ModelOpt's older exports, whose config says nothing of quantisation."""
    found = []
    edit_json(
        folder / "config.json", lambda config: found.append(config.pop("quantization_config"))
    )
    settings = {"quant_algo": found[0]["quant_algo"], "exclude_modules": ["lm_head"]} | more
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
