"""compressed-tensors' rotations at run time, against a float twin that has them in its weights."""

import copy
import json
import pickle

import pytest
import torch
from exporters import ROTATIONS, beside_fp8, compressed_tensors, rotated
from safetensors.torch import load_file
from tiny_models import (
    assert_compiles,
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_json,
    edit_tensors,
    llama,
    loaded_saved_and_loaded,
    logits,
    mixtral,
    qwen3_moe,
)

from torch_fp4 import (
    dequantize_model,
    from_pretrained,
    fuse_projections,
    merge_adapter,
    save_pretrained,
)
from torch_fp4.integrations._transformers import rotations

DOWN = "model.layers.0.mlp.down_proj"
MATRIX = f"{DOWN}.R4_input.weight"


def biased():
    return llama(attention_bias=True, intermediate_size=128)


CASES = {
    "blocks": (llama, "R4", compressed_tensors, "."),
    "whole, both sides": (biased, "QuIP", compressed_tensors, "."),
    "any matrix": (llama, "matrix", compressed_tensors, "."),
    "fp8 and float layers": (biased, "QuIP", beside_fp8(compressed_tensors, "channel"), "s.0"),
    "experts": (qwen3_moe, "R4", compressed_tensors, "."),
    "numbered experts": (mixtral, "QuIP", compressed_tensors, "."),
}


def edit_group(folder, change):
    def edit(config):
        (group,) = config["quantization_config"]["transform_config"]["config_groups"].values()
        change(group)

    edit_json(folder / "config.json", edit)


@pytest.fixture
def twin(tmp_path):
    return rotated(llama(), tmp_path, ROTATIONS["R4"])


@pytest.mark.parametrize(("make", "groups", "exporter", "only"), CASES.values(), ids=CASES)
def test_saving_and_resuming(make, groups, exporter, only, integration, device, tmp_path):
    twin = rotated(make(), tmp_path / "first", ROTATIONS[groups], exporter, only)
    _, again, saved = loaded_saved_and_loaded(tmp_path, twin, device)
    again.load_state_dict(saved)
    assert_same_logits(again, twin)
    assert_same_logits(dequantize_model(again), twin)


@pytest.mark.parametrize(("make", "groups"), [(biased, "QuIP"), (qwen3_moe, "R4")])
def test_fusing_compiling_and_generating(make, groups, device, tmp_path, monkeypatch):
    twin = rotated(make(), tmp_path, ROTATIONS[groups])
    model = fuse_projections(from_pretrained(tmp_path).to(device))
    assert_same_logits(model, twin)
    assert_compiles(model.model.layers[0].self_attn.o_proj, torch.randn(3, 64, device=device))
    assert_same_tokens_once_prepared(model, twin, monkeypatch)


@pytest.mark.parametrize("groups", ["QuIP", "matrix"])
def test_neither_autocast_nor_tf32_narrows_a_rotation(groups, device, tmp_path):
    twin = rotated(biased(), tmp_path, ROTATIONS[groups])
    model, before = from_pretrained(tmp_path, device=device), torch.get_float32_matmul_precision()
    rotation = model.model.layers[0].self_attn.q_proj.input_rotation
    block = rotation.weight.double() / (8 if groups == "QuIP" else 1)
    whole = torch.block_diag(*[block] * (64 // len(block)))
    x, grad = torch.randn(40, 64, device=device).requires_grad_(), torch.randn(40, 64).to(device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            (y := rotation(x)).backward(grad)
            dequantize_model(model)
    finally:
        torch.set_float32_matmul_precision(before)
    torch.testing.assert_close(y, (x.double() @ whole).float())
    torch.testing.assert_close(x.grad, (grad.double() @ whole.T).float())
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict())


def test_layers_share_one_float32_matrix(twin, tmp_path, monkeypatch):
    model = from_pretrained(tmp_path)
    for each in (copy.deepcopy(model).bfloat16(), pickle.loads(pickle.dumps(model))):
        first, second = (layer.mlp.down_proj.input_rotation for layer in each.model.layers)
        assert first is second
        assert first.weight.dtype == torch.float32
        assert (logits(each) - logits(twin)).norm() < 0.1 * logits(twin).norm()
    assert_same_tokens_once_prepared(model, twin, monkeypatch)
    assert hasattr(model.model.layers[0].mlp, "gate_up_proj")


@pytest.mark.parametrize("groups", ["QuIP", "matrix"])
def test_a_merged_adapter_is_rotated_too(groups, tmp_path):
    peft = pytest.importorskip("peft")
    rotated(llama(intermediate_size=128), tmp_path, ROTATIONS[groups])
    config = peft.LoraConfig(
        target_modules=["q_proj", "o_proj"], init_lora_weights=False, lora_alpha=64
    )
    model, x = peft.get_peft_model(from_pretrained(tmp_path), config), torch.randn(64, 64)
    attention = model.get_base_model().model.layers[0].self_attn
    expected = attention.q_proj(x), attention.o_proj(x)
    merge_adapter(model)
    for actual, exact in zip((attention.q_proj(x), attention.o_proj(x)), expected, strict=True):
        assert (actual - exact).norm() < 0.2 * exact.norm()  # the rounding of FP4 is about 0.1


def test_offloading(twin, load, tmp_path):
    rest = ("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    places = {"model.layers.0": "disk"} | dict.fromkeys(rest, "cpu")
    assert_same_logits(load(tmp_path, device_map=places, offload_folder=tmp_path / "off"), twin)


@pytest.mark.parametrize("groups", ROTATIONS)
def test_compressed_tensors_applies_what_we_save(groups, tmp_path):
    """Its own hooks, on a float model with the stored weights and matrices."""
    library = pytest.importorskip("compressed_tensors.transform")
    twin = rotated(biased(), tmp_path / "first", ROTATIONS[groups])
    model = from_pretrained(tmp_path / "first")
    save_pretrained(model, tmp_path / "again")
    settings = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    theirs = copy.deepcopy(twin)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            theirs.get_submodule(name).weight.data = layer._quantized().dequantize()
    theirs.load_state_dict({k: v for k, v in model.state_dict().items() if "bias" in k}, False)
    config = library.TransformConfig.model_validate(settings["transform_config"])
    library.apply_transform_config(theirs, config)
    saved = load_file(tmp_path / "again/model.safetensors")
    matrices = {name: each for name, each in saved.items() if name.endswith("put.weight")}
    assert not theirs.load_state_dict(matrices, strict=False).unexpected_keys
    assert_same_logits(theirs, twin)


def test_a_matrix_in_every_layer_or_in_none(twin, tmp_path):
    other = MATRIX.replace("layers.0", "layers.1")
    edit_tensors(tmp_path, lambda tensors: tensors.update({other: tensors[MATRIX].clone()}))
    assert_same_logits(from_pretrained(tmp_path), twin)
    edit_tensors(tmp_path, lambda tensors: tensors[other].neg_())
    with pytest.raises(ValueError, match=f"{other} in .* differs from {MATRIX}"):
        from_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(each) for each in (MATRIX, other)])
    assert_same_logits(from_pretrained(tmp_path), twin)


def test_one_rotation_of_queries_and_keys_changes_nothing(twin, load, tmp_path):
    both = [{"targets": "re:.*self_attn$", "location": each} for each in ("q_attn", "k_cache")]
    edit_group(tmp_path, lambda group: group["apply"].extend(both))
    name = "model.layers.0.self_attn.R4_q_attn.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[MATRIX].clone()}))
    assert_same_logits(load(tmp_path), twin)
    edit_group(tmp_path, lambda group: group["apply"].pop())
    with pytest.raises(ValueError, match="changes the products of queries and keys"):
        load(tmp_path)


def also(*targets):
    return lambda group: group["apply"][0]["targets"].extend(targets)


WRONG_GROUPS = {
    "of type 'givens'": lambda group: group.update(type="givens"),
    "with seed = 3": lambda group: group.update(seed=3),
    "with head_dim = -16": lambda group: group.update(head_dim=-16),
    "of width 96, in blocks of 64": lambda group: group.update(head_dim=64),
    r"must be BF16 or .* \[32, 32\]": lambda group: group.update(head_dim=32),
    "no stored permutation": lambda group: group.update(randomize=True),
    "twice at its input": lambda group: group["apply"].append(group["apply"][0]),
    "no transform_config targets": lambda group: group["apply"][0].update(ignore=DOWN),
    "rotates model.embed_tokens, a Embedding": also("Embedding"),
    "is no regular expression": also("re:("),
    "is past the limits": also("re:((a{999}){999}){999}"),
    "takes over the limit": also(r"re:(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\9\8\7\6\5\4\3\2\1\d\d"),
}


@pytest.mark.parametrize("words", WRONG_GROUPS)
def test_a_wrong_group(words, twin, tmp_path, monkeypatch):
    monkeypatch.setattr(rotations, "_MAX_MATCHING_SECONDS", 0.5)
    edit_group(tmp_path, WRONG_GROUPS[words])
    with pytest.raises(ValueError, match=words):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_float_layer_refuses_its_unrotated_weight(dtype, tmp_path):
    rotated(llama(), tmp_path, ROTATIONS["R4"], only="self_attn")
    model = from_pretrained(tmp_path, dtype=dtype)
    before = logits(model)
    with pytest.raises(ValueError, match=f"{DOWN}.weight lacks its rotation"):
        model.load_state_dict(
            {f"{DOWN}.weight": load_file(tmp_path / "model.safetensors")[f"{DOWN}.weight"]},
            strict=False,
        )
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits(model), before)


def test_what_would_lose_a_rotation_is_refused(twin, integration, tmp_path):
    state = load_file(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{MATRIX} is not the model's own"):
        from_pretrained(tmp_path).load_state_dict({MATRIX: -state[MATRIX]}, strict=False)
    edit_tensors(tmp_path, lambda tensors: tensors[MATRIX].div_(4))
    with pytest.raises(ValueError, match="must hold only 1 and -1"):
        from_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].pop("transform_config"))
    with pytest.raises(ValueError, match=f"{MATRIX} in .* no transform_config targets"):
        from_pretrained(tmp_path)

    rotated(qwen3_moe(), tmp_path / "float experts", ROTATIONS["R4"], only="self_attn")
    with pytest.raises(ValueError, match=r"experts\.0\.down_proj, a float weight"):
        from_pretrained(tmp_path / "float experts")
    rotated(llama(tie_word_embeddings=True), tmp_path / "tied", ROTATIONS["R4"])
    edit_group(tmp_path / "tied", also("lm_head"))
    with pytest.raises(ValueError, match="lm_head, whose weight is tied"):
        from_pretrained(tmp_path / "tied")
    rotated(llama(), tmp_path / "fp8", ROTATIONS["R4"], beside_fp8(compressed_tensors, "mx", "."))
    with pytest.raises(ValueError, match="cannot be quantised again"):
        from_pretrained(tmp_path / "fp8", quantization_config=integration.Fp4Config())
