"""Look-alikes of published checkpoints, and exporters' own files, against their float twins."""

import functools
import json
import re

import exporters
import pytest
import torch
from conftest import GOLDEN
from safetensors.torch import load_file
from tiny_models import assert_same_logits, edit_json, packed_names, transformers

from torch_fp4 import from_pretrained

PUBLISHED = GOLDEN.parent / "published"
CONFIGS = sorted(path for path in PUBLISHED.glob("*_config.json") if "hf_quant" not in path.name)
LAYERS = 4
# The first pattern that matches a whole key gives its value.
SIZES = {
    r"vocab_size.*": 96,
    r".*hidden_size|.*intermediate_size|.*lora_rank|moe_latent_size": 64,
    r"num_hidden_layers": LAYERS,
    r"depth|vt_num_hidden_layers|first_k_dense_replace|num_hash_layers|n_group|topk_group": 1,
    r"(num|n_routed|num_local)_experts|(vt_)?num_(attention_)?heads|mamba_num_heads": 4,
    r"(num_)?experts_per_tok(en)?|top_k_experts|[no]_groups|index_n_heads|linear_num_\w+": 2,
    r"mamba_head_dim|ssm_state_size|linear_\w+_head_dim|chunk_size": 32,
    r"position_embedding_size|num_position_embeddings": 16,
    r"(pad|bos|eos)_token_id": 1,
}
LINEAR = re.compile(r"(?!.*vis).*\.(\w+_proj(_qkv|_z|_with_mqa)?|w\d|w[qo]_[ab]|wkv)\.weight")
REFUSED = "moonshotai--Kimi-K2.5"


def shrunk(config):
    small, depth = {}, config.get("num_hidden_layers")
    for key, value in config.items():
        size = next((size for keys, size in SIZES.items() if re.fullmatch(keys, key)), None)
        # Nemotron Ultra's limit, 1e308, overflows in transformers' own float32 code.
        if key in ("quantization_config", "auto_map", "time_step_limit"):
            continue
        if size and value:
            value = size
        elif isinstance(value, dict):
            value = shrunk(value)
        elif key in ("hybrid_override_pattern", "layers_block_type"):  # one layer of each kind
            value = "ME*E" if isinstance(value, str) else ["mamba", "moe", "attention", "moe"]
        elif isinstance(value, list) and depth and len(value) >= depth:
            value = value[depth - LAYERS : depth] if key == "layer_types" else value[:LAYERS]
        elif key == "num_key_value_heads":
            value = 4 if value == config["num_attention_heads"] else min(value, 2)
        small[key] = small[key.removeprefix("vt_")] = value  # as transformers names Kimi's
    return small


def float_model(config):
    try:
        small = transformers.AutoConfig.for_model(**shrunk(config))
    except ValueError as error:
        if "Unrecognized model" not in str(error):
            raise
        return None
    has_vision = "vision_config" in config
    auto = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_config(small, dtype=torch.float32)


def exporter_for(settings):
    """Writes each layer as these settings say."""
    listed = settings.get("quantized_layers", {}).items()
    in_fp8 = {name.rpartition(".")[2] for name, each in listed if each["quant_algo"] == "FP8"}

    @functools.wraps(exporters.modelopt)
    def write(name, shape, format):
        if settings.get("format") == "pack-quantized":  # INT4
            codes = torch.zeros(shape[0], shape[1] // 8, dtype=torch.int32)
            return {f"{name}_packed": codes}, torch.zeros(shape)
        if settings.get("quant_method") == "fp8":
            if ".experts." not in name:
                return exporters.fp8(name, shape, "e8m0 block", "scale")
            if "quant_algo" not in settings:  # DeepSeek's own MXFP4
                codes, scale, _, values = exporters.draw(shape, "mxfp4")
                own_scale = name.removesuffix("weight") + "scale"
                return {name: codes.view(torch.int8), own_scale: scale}, values
        if name.split(".")[-2] in in_fp8 and "expert" not in name:
            return exporters.fp8(name, shape, "tensor")
        return exporters.modelopt(name, shape, format)

    return exporters.one_by_one(write)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name.removesuffix("_config.json"))
def test_published(path, integration, tmp_path):
    config = json.loads(path.read_text())
    settings = config.get("text_config", {}).get("quantization_config")
    settings = config.get("quantization_config", settings)
    own_file = path.with_name(path.name.replace("_config", "_hf_quant_config"))
    own = json.loads(own_file.read_text()) if own_file.exists() else None

    def publish():
        changes = {"architectures": config["architectures"], "quantization_config": settings}
        edit_json(tmp_path / "config.json", lambda saved: saved.update(changes))
        if own:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))

    if (model := float_model(config)) is None:
        pytest.skip(f"transformers cannot build a {config['model_type']}")
    if config["model_type"] == "gpt_oss":
        twin = exporters.export(model, tmp_path, exporters.gpt_oss, "mxfp4")
    else:
        exporter, layers = exporter_for(settings or own["quantization"]), LINEAR
        twin = exporters.export(model, tmp_path, exporter, "nvfp4", layers=layers)
    publish()
    if path.name.startswith(REFUSED):
        with pytest.raises(ValueError, match=r"\(I32 .* neither float nor packed"):
            from_pretrained(tmp_path)
        return
    for load in (from_pretrained, type(model).from_pretrained):
        loaded = load(tmp_path)
        assert type(loaded) is type(model)
        assert packed_names(loaded)
        assert_same_logits(loaded, twin)


def decoded(tensors):
    """Every weight in float32, by the formulas of the exporters' documents."""
    floats = {}
    for name, stored in tensors.items():
        prefix = f"{name}_" if stored.dim() == 3 else name.rpartition(".")[0] + "."
        if re.search(r"(weight|input|\.[kv])_(global_)?scale|\.[kv]_bias", name):
            continue
        values = stored.float()
        if stored.dtype == torch.float8_e4m3fn:
            values *= tensors[f"{prefix}weight_scale"]
        elif stored.dtype == torch.uint8:
            codes, scale = stored.long(), tensors[f"{prefix}weight_scale"]
            codes, scale = (codes.mT, scale.mT) if codes.dim() == 3 else (codes, scale)
            values = exporters.E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
            scale = 2 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale.double()
            values *= scale.repeat_interleave(values.shape[-1] // scale.shape[-1], -1)
            values *= tensors.get(f"{prefix}weight_scale_2", 1)
            values /= tensors.get(f"{prefix}weight_global_scale", 1)
            values = (values.mT if codes.dim() == 3 else values).float().contiguous()
        floats[name.removesuffix("_packed")] = values
    return floats


def stack_experts(floats, config):
    """transformers does not do so for Gemma 4 and Llama 4."""
    first = ".0.down_proj.weight"
    for owner in [name.removesuffix(first) for name in floats if name.endswith(f"experts{first}")]:
        gate, up, down = (
            torch.stack([floats.pop(f"{owner}.{each}.{part}_proj.weight") for each in range(4)])
            for part in ("gate", "up", "down")
        )
        for name, stack in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
            floats[f"{owner}.{name}"] = stack.mT if "llama4" in config.model_type else stack


@pytest.mark.parametrize("folder", sorted(GOLDEN.glob("exports/*")), ids=lambda path: path.name)
def test_exports(folder, load):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    floats = decoded(load_file(folder / "model.safetensors"))
    if folder.name == "ct_llama_r4":  # each down_proj rotates its input, in blocks of 16
        del floats["model.layers.0.mlp.down_proj.R4_input.weight"]
        rotation = torch.block_diag(*[exporters.sylvester(16).float() / 4] * 6)
        floats |= {name: each @ rotation.T for name, each in floats.items() if "down_proj" in name}
    if config.model_type.startswith(("gemma4", "llama4")):
        stack_experts(floats, config)
    twin, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=floats, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    model = load(folder, dtype=torch.float32)
    assert packed_names(model)
    assert_same_logits(model, twin)
