"""Writes tiny checkpoints as each exporter does, and gives their float twins.

It uses nothing of torch_fp4, so it cannot share a wrong name or formula with the loader.
"""

import functools
import inspect
import itertools
import json
import re

import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, edit_tensors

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
    if len(shape) == 3:  # ModelOpt's stacks have one
        stored, values = fp8("weight", (shape[0] * shape[1], shape[2]), "tensor")
        stack = {name: stored["weight"].view(shape), f"{name}_weight_scale": stored["weight_scale"]}
        return stack, values.view(shape)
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


def one_by_one(exporter, is_transposed=False):
    """An exporter that writes a stack of experts as a layer for each matrix of each expert."""

    @functools.wraps(exporter)
    def write(name, shape, format):
        if len(shape) != 3:
            return exporter(name, shape, format)
        count, rows, columns = (shape[0], shape[2], shape[1]) if is_transposed else shape
        (owner, _, stack), tensors, values = name.rpartition("."), {}, []
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert in range(count):
            for part in parts:
                layer = f"{owner}.{expert}.{part}.weight"
                stored, weight = exporter(layer, (rows // len(parts), columns), format)
                tensors |= stored
                values.append(weight)
        stacked = torch.cat(values).view(count, rows, columns)
        return tensors, stacked.mT.contiguous() if is_transposed else stacked

    return write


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
    floats = _export(model, folder, exporter, format, only, layers, **options)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats)


def _export(model, folder, exporter, format, only, layers, **options):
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
    save_file(stored, path)
    relabel(folder, settings_of(exporter, format))
    return floats


def _group(kind, *entries, **settings):
    keys = ("location", "targets", "inverse")
    return {
        "type": kind,
        "apply": [dict(zip(keys, each, strict=True)) for each in entries],
    } | settings


_PROJECTIONS = [r"re:.*(_proj|\.w\d)$"]
ROTATIONS = {
    "R4": {"R4": _group("hadamard", ("input", ["re:.*down_proj$"], False), head_dim=16)},
    "QuIP": {
        "u": _group("random-hadamard", ("output", _PROJECTIONS, True), randomize=True),
        "v": _group("random-hadamard", ("input", _PROJECTIONS, False)),
    },
    "matrix": {
        "m": _group(
            "random-matrix",
            ("input", ["re:.*q_proj$"], False),
            ("output", ["re:.*[ov]_proj$"], True),
            head_dim=8,
        )
    },
}


def sylvester(size):
    """Each entry is -1 to the number of bits that its row and its column share."""
    shared = [[(row & column).bit_count() for column in range(size)] for row in range(size)]
    return (-1.0) ** torch.tensor(shared).double()


def _draw_transform(group, size):
    if group["type"] == "random-matrix":
        return {"weight": torch.eye(size) + torch.rand(size, size) / size}
    if group["type"] == "hadamard":
        return {"weight": sylvester(size)}
    stored = {"weight": sylvester(size) * (2 * torch.randint(2, (size,)) - 1)}
    return stored | ({"perm": torch.randperm(size)} if group.get("randomize") else {})


def _as_applied(group, entry, stored):
    """The matrix that multiplies a block of activations from the right."""
    matrix = stored["weight"].double()
    if group["type"] == "random-matrix":
        return matrix
    if "perm" in stored:
        matrix = matrix[stored["perm"]][:, stored["perm"]]
    return (matrix.T if entry["inverse"] else matrix) / len(matrix) ** 0.5


def rotated(model, folder, groups, exporter=compressed_tensors, only="."):
    """As `export`, with a `transform_config`. The twin has the rotations in its weights."""
    floats, drawn, matrices = _export(model, folder, exporter, "nvfp4", only, PROJECTION), {}, {}
    for group_name, group in groups.items():
        for entry, name in itertools.product(group["apply"], sorted(floats)):
            layer, side = name.removesuffix(".weight"), entry["location"]
            if not re.match(entry["targets"][0].removeprefix("re:"), layer):
                continue
            weight = floats[name].double()
            width = weight.shape[side == "input"]
            key = group_name, group.get("head_dim", width), entry["inverse"]
            if key not in drawn:
                drawn[key] = _draw_transform(group, key[1])
                matrices |= {f"{layer}.{group_name}_{side}.{k}": v for k, v in drawn[key].items()}
            whole = torch.block_diag(*[_as_applied(group, entry, drawn[key])] * (width // key[1]))
            floats[name] = (weight @ whole.T if side == "input" else whole.T @ weight).float()
            if side == "output" and f"{layer}.bias" in floats:
                floats[f"{layer}.bias"] = floats[f"{layer}.bias"] @ whole.float()
    edit_tensors(folder, lambda tensors: tensors.update(matrices))
    settings = settings_of(exporter, "nvfp4") | {"transform_config": {"config_groups": groups}}
    relabel(folder, settings)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats)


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
