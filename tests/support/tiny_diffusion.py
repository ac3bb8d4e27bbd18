"""Tiny diffusion transformers, and their single files as ComfyUI and ModelOpt write them.

It uses nothing of torch_fp4, so it cannot share a wrong name or formula with the loader.
"""

import json
import re

import pytest
import torch
from exporters import draw
from safetensors.torch import save_file

diffusers = pytest.importorskip("diffusers")


def _heads(width):
    return {"attention_head_dim": 16, "num_attention_heads": width // 16}


def flux(width=32):
    sizes = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
    widths = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(**sizes, **widths, **_heads(width)).eval(), {
        "hidden_states": torch.randn(1, 6, 16),
        "encoder_hidden_states": torch.randn(1, 4, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(6, 3),
        "txt_ids": torch.rand(4, 3),
    }


def flux2(width=32):
    sizes = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 4, 4, 4)}
    widths = {"in_channels": 16, "joint_attention_dim": 32, "timestep_guidance_channels": 32}
    return diffusers.Flux2Transformer2DModel(**sizes, **widths, **_heads(width)).eval(), {
        "hidden_states": torch.randn(1, 6, 16),
        "encoder_hidden_states": torch.randn(1, 4, 32),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([0.004]),
        "img_ids": torch.rand(6, 4),
        "txt_ids": torch.rand(4, 4),
    }


def wan(width=32, text_dim=32, out_channels=4):
    sizes = {"num_layers": 1, "in_channels": 4, "out_channels": out_channels, "rope_max_seq_len": 8}
    widths = {"text_dim": text_dim, "freq_dim": 32, "ffn_dim": 2 * width}
    return diffusers.WanTransformer3DModel(**sizes, **widths, **_heads(width)).eval(), {
        "hidden_states": torch.randn(1, 4, 1, 4, 4),
        "encoder_hidden_states": torch.randn(1, 4, text_dim),
        "timestep": torch.tensor([500]),
    }


def qwen_image(width=32):
    sizes = {"num_layers": 1, "axes_dims_rope": (4, 4, 8)}
    widths = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32}
    return diffusers.QwenImageTransformer2DModel(**sizes, **widths, **_heads(width)).eval(), {
        "hidden_states": torch.randn(1, 4, 16),
        "encoder_hidden_states": torch.randn(1, 4, 32),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [(1, 2, 2)],
    }


FAMILIES = [flux, flux2, wan, qwen_image]


@torch.no_grad()
def sample(model, inputs):
    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return model(**{name: placed(value) for name, value in inputs.items()})[0].cpu()


def assert_same_sample(model, twin, inputs):
    torch.testing.assert_close(sample(model, inputs), sample(twin, inputs), rtol=1e-3, atol=1e-3)


# From diffusers' names to the makers'. Tensors that get one name are joined, in the order of
# the digit after "#".
_BFL = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^\w+\.timestep_embedder": "time_in",
    r"^\w+\.guidance_embedder": "guidance_in",
    r"^\w+\.text_embedder": "vector_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^proj_out": "final_layer.linear",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    **{rf"(^single.*)attn.to_{x}\.": rf"\1linear1#{i}." for i, x in enumerate("qkv")},
    r"proj_mlp": "linear1#3",
    r"attn.to_qkv_mlp_proj": "linear1",
    r"(^single.*)(proj_out|attn.to_out)": r"\1linear2",
    r"(^single.*)norm.linear": r"\1modulation.lin",
    r"(^single.*)attn.norm_q.weight": r"\1norm.query_norm.scale",
    r"(^single.*)attn.norm_k.weight": r"\1norm.key_norm.scale",
    **{rf"attn.to_{x}\.": f"img_attn.qkv#{i}." for i, x in enumerate("qkv")},
    **{rf"attn.add_{x}_proj": f"txt_attn.qkv#{i}" for i, x in enumerate("qkv")},
    r"attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    r"attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    r"attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    r"attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"norm1.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net.0.proj|linear_in": "0",
    r"net.2|linear_out": "2",
}
_WAN = {
    r"condition_embedder.(time|text)_embedder.linear_1": r"\1_embedding.0",
    r"condition_embedder.(time|text)_embedder.linear_2": r"\1_embedding.2",
    r"condition_embedder.time_proj": "time_projection.1",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out.0": "o",
    r"to_([qkv])": r"\1",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
    r"net.0.proj": "0",
    r"net.2": "2",
    r"norm2": "norm3",
}


def _makers_names(model):
    """Each of the maker's tensors, and the model's tensors that are its rows."""
    kind = type(model).__name__
    rules = _BFL if "Flux" in kind else _WAN if "Wan" in kind else {}
    renamed = {}
    for name in model.state_dict():
        new = name
        for pattern, replacement in rules.items():
            new = re.sub(pattern, replacement, new)
        renamed[new] = name
    parts = {}
    for new in sorted(renamed):
        parts.setdefault(re.sub(r"#\d", "", new), []).append(renamed[new])
    return parts


def _blocked(scale):
    rows, columns = scale.shape
    padded_rows, padded_columns = rows + -rows % 128, columns + -columns % 4
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    tile = r // 128 * (padded_columns // 4) + c // 4
    flat = torch.zeros(padded_rows * padded_columns, dtype=torch.uint8)
    flat[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scale.view(torch.uint8)
    return flat.view(padded_rows, padded_columns).view(scale.dtype)


def _encode(layer, shape, layout):
    is_comfyui = layout == "comfyui"
    padded = [size + -size % 16 for size in shape] if is_comfyui else shape
    codes, scale, global_scale, values = draw(tuple(padded), "nvfp4", is_comfyui)
    tensors = {
        f"{layer}.weight": codes,
        f"{layer}.weight_scale": _blocked(scale) if is_comfyui else scale,
        f"{layer}.weight_scale_2": global_scale / 4,
        f"{layer}.input_scale": torch.tensor(0.25),
    }
    return tensors, values[: shape[0], : shape[1]] / 4


def as_tensor(mark):
    return torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)


@torch.no_grad()
def write_single_file(model, folder, layout, *, marks=None, only=".", prefix="", edit=None):
    """Writes random FP4 layers, and gives `model` their values. Returns the path.

    `layout` None writes floats. `marks` is "header" or "tensors". The config goes in `folder`.
    """
    state, tensors, layers = model.state_dict(), {}, {}
    for name, parts in _makers_names(model).items():
        tensor = torch.cat([state[part] for part in parts])
        layer = prefix + name.removesuffix(".weight")
        if layout and tensor.dim() == 2 and re.search(only, name):
            encoded, tensor = _encode(layer, tensor.shape, layout)
            tensors |= encoded
            layers[layer] = {"format": "nvfp4"}
        else:
            tensors[prefix + name] = tensor
        if "adaLN" in name:  # the makers have the shift first, and diffusers the scale
            tensor = tensor.roll(len(tensor) // 2, dims=0)
        for part, rows in zip(parts, tensor.split([len(state[p]) for p in parts]), strict=True):
            state[part].copy_(rows)
    metadata = {}
    if marks == "header":
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    elif marks == "tensors":
        tensors |= {f"{layer}.comfy_quant": as_tensor(mark) for layer, mark in layers.items()}
    if edit:
        edit(tensors, metadata)
    model.save_config(folder)
    save_file(tensors, folder / "single.safetensors", metadata)
    return folder / "single.safetensors"
