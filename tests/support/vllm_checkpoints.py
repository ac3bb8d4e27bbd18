"""Tiny checkpoints whose settings are as complete as vLLM wants them. No two scales are shared."""

import re

import exporters
import tiny_families
import torch
from safetensors.torch import load_file
from tiny_models import edit_tensors

import torch_fp4

TOKENS = torch.arange(3, 19)
_FLOAT_LAYERS = ["lm_head", "re:.*gate$"]
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}


def _compressed_tensors(format, w4a4):
    weights = {"num_bits": 4, "type": "float", "symmetric": True}
    if format == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": 16}
    else:
        weights |= {"strategy": "group", "group_size": 32}
    activations = weights | {"dynamic": "local" if format == "nvfp4" else True}
    group = {"targets": ["Linear"], "weights": weights}
    group |= {"input_activations": activations if w4a4 else None}
    return {"config_groups": {"group_0": group}, "ignore": _FLOAT_LAYERS}


def _quark():
    weight = {"dtype": "fp4", "scale_format": "e8m0", "qscheme": "per_group", "group_size": 32}
    return {
        "global_quant_config": {"weight": weight, "input_tensors": weight | {"is_dynamic": True}},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": _FLOAT_LAYERS,
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def write(folder, family, exporter, format, *, w4a4=True, more=None, **sizes):
    """`more` are further quantisation settings."""
    sizes = {"intermediate_size": 128, "head_dim": 16} | sizes
    if "moe" in family:
        sizes = {"moe_intermediate_size": 64} | sizes
    if family == "gpt_oss":
        sizes |= {"max_position_embeddings": 131072, "rope_parameters": None}  # the published ones
    exporter = getattr(exporters, exporter)
    exporters.export(tiny_families.float_model(family, **sizes), folder, exporter, format)
    settings = {
        exporters.modelopt: {
            "quant_algo": "NVFP4" if w4a4 else "W4A16_NVFP4",
            "ignore": ["lm_head", "*gate"],
        },
        exporters.compressed_tensors: _compressed_tensors(format, w4a4),
        exporters.quark: _quark(),
        exporters.gpt_oss: {},
    }[exporter]
    exporters.relabel(folder, exporters.settings_of(exporter, format) | settings | (more or {}))
    if not w4a4:
        edit_tensors(folder, lambda tensors: _drop(tensors, r"input_(global_)?scale$"))
    return folder


def write_pair(folder, *checkpoint, **options):
    """Two with other weights. gpt-oss's attention sinks stay, as vLLM's reload passes over them."""

    def clear_sinks(tensors):
        tensors |= {name: torch.zeros_like(x) for name, x in tensors.items() if "sinks" in name}

    pair = [write(folder / name, *checkpoint, **options) for name in ("old", "new")]
    for each in pair:
        edit_tensors(each, clear_sinks)
    return pair


def write_beside_fp8(folder, exporter):
    """Attention in FP8, and the rest in NVFP4."""
    is_modelopt = exporter == "modelopt"
    mixed = exporters.beside_fp8(
        getattr(exporters, exporter), "tensor" if is_modelopt else "channel"
    )
    exporters.export(tiny_families.float_model("qwen3_moe", head_dim=16), folder, mixed, "nvfp4")
    if is_modelopt:
        edit_tensors(folder, _share_fp8_scales)
    exporters.relabel(
        folder, _mixed_modelopt(folder) if is_modelopt else _mixed_compressed_tensors()
    )
    return folder


def _share_fp8_scales(tensors):
    """vLLM would need its compiled code to bring q, k and v to one scale."""
    for name in [name for name in tensors if re.search("self_attn.*weight_scale", name)]:
        tensors[name].fill_(2e-3)
        tensors[name.replace("weight", "input")] = torch.tensor(0.05)


def write_mixed(folder, algorithm, more=()):
    """MXFP4 in ModelOpt's list of layers, under this name. `more` are further entries."""
    write(folder, "qwen3_moe", "modelopt", "mxfp4")
    settings = _mixed_modelopt(folder)
    layers = settings["quantized_layers"]
    layers |= {name: {"quant_algo": algorithm, "group_size": 32} for name in layers} | dict(more)
    exporters.relabel(folder, settings)
    return folder


def quarks_nvfp4():
    """The scheme of a layer."""
    stages = [
        {"dtype": "fp4", "qscheme": "per_group", "group_size": 16},
        {"dtype": "fp8_e4m3", "qscheme": "per_tensor"},
    ]
    return {"weight": stages, "input_tensors": [stages[0] | {"is_dynamic": True}, stages[1]]}


def _mixed_modelopt(folder):
    names = load_file(folder / "model.safetensors")
    layers = [name.removesuffix(".weight_scale") for name in names if name.endswith("weight_scale")]
    algorithms = {name: {"quant_algo": "FP8" if "attn" in name else "NVFP4"} for name in layers}
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": algorithms,
    }


def _mixed_compressed_tensors():
    settings = _compressed_tensors("nvfp4", w4a4=True)
    groups = settings["config_groups"]
    groups["group_0"] |= {"targets": ["re:.*mlp.*"], "format": "nvfp4-pack-quantized"}
    groups["group_1"] = {
        "targets": ["re:.*self_attn.*proj"],
        "format": "float-quantized",
        "weights": _FP8,
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }
    return settings | {"quant_method": "compressed-tensors", "format": "mixed-precision"}


def _drop(tensors, pattern):
    for name in [name for name in tensors if re.search(pattern, name)]:
        del tensors[name]


@torch.no_grad()
def expected_logits(folder, tokens=TOKENS):
    model = torch_fp4.from_pretrained(folder, device="cpu", dtype=torch.float32)
    return model(tokens[None]).logits[0]


def errors(actual, expected):
    """Of each token's logits, relative to their spread."""
    actual, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (actual, expected))
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
