"""`load_state_dict` takes back what a model saved, or refuses it even with `strict=False`."""

import copy

import pytest
import torch
from exporters import export, modelopt
from safetensors.torch import load_file
from tiny_models import (
    SIZES,
    assert_same_logits,
    gpt_oss,
    llama,
    llava,
    mixtral,
    qwen3_moe,
    transformers,
)

from torch_fp4 import fuse_projections, quantize_model, save_pretrained

FORMS = {
    "dense": (lambda: llama(attention_bias=True), "nvfp4", ()),
    "mxfp4": (llama, "mxfp4", ()),
    "experts": (qwen3_moe, "nvfp4", ()),
    "renamed": (llava, "nvfp4", ()),
    "renamed experts": (mixtral, "nvfp4", ()),
    "float experts": (mixtral, "nvfp4", "experts"),
    "stacks": (gpt_oss, "mxfp4", "self_attn"),
    "interleaved experts": (gpt_oss, "nvfp4", ()),
}
each_form = pytest.mark.parametrize(("make", "format", "skip"), FORMS.values(), ids=FORMS)


def assert_same_state(actual, expected, rtol=0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=rtol, atol=0)


@each_form
@pytest.mark.parametrize("strict", [True, False])
def test_a_saved_file(make, format, skip, strict, device, tmp_path):
    saved, other = (quantize_model(make(), format, skip=skip).to(device) for _ in range(2))
    save_pretrained(saved, tmp_path)
    same, state = copy.deepcopy(saved), load_file(tmp_path / "model.safetensors")
    for model, rtol in ((same, 0), (other, 2**-23)):
        model.load_state_dict(state, strict=strict)
        assert_same_state(model, saved, rtol)


@pytest.mark.parametrize("form", ["dense", "experts", "renamed experts", "stacks"])
def test_shard_by_shard(form, tmp_path):
    make, format, skip = FORMS[form]
    saved = quantize_model(make(), format, skip=skip)
    saved.save_pretrained(tmp_path, max_shard_size=1000)
    model = copy.deepcopy(saved)
    for name, tensor in model.state_dict().items():
        if not name.endswith("proj.weight_global_scale"):
            tensor.zero_()
    for shard in tmp_path.glob("*.safetensors"):
        model.load_state_dict(load_file(shard), strict=False)
    assert_same_state(model, saved, 2**-23)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("is_file", [False, True])
def test_a_packed_layer_that_is_now_in_float(format, is_file, tmp_path):
    """Format version 1 packed some layers whose weights their model reads."""
    saved, model = (quantize_model(llama(), format, skip=skip) for skip in ((), "o_proj"))
    save_pretrained(saved, tmp_path)
    model.load_state_dict(
        load_file(tmp_path / "model.safetensors") if is_file else saved.state_dict()
    )
    assert_same_logits(model, saved)


def test_a_float_tensor_stored_among_the_experts(tmp_path):
    if not hasattr(transformers, "LagunaConfig"):
        pytest.skip("this transformers has no Laguna")
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = transformers.LagunaForCausalLM(transformers.LagunaConfig(**SIZES | sizes))
    saved = quantize_model(copy.deepcopy(model), "nvfp4")
    saved.model.layers[1].mlp.gate.e_score_correction_bias.data.normal_()
    save_pretrained(saved, tmp_path)
    quantize_model(model, "nvfp4").load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_state(model, saved)


def test_a_compiled_part(tmp_path):
    saved, model = (quantize_model(qwen3_moe(), "nvfp4") for _ in range(2))
    save_pretrained(saved, tmp_path)
    layer = model.model.layers[1]
    model.model.layers[1] = torch.compile(layer)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_state(layer, saved.model.layers[1], 2**-23)


def test_what_cannot_be_taken_is_refused(tmp_path):
    def refused(model, state, message):
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state, strict=False)

    model = quantize_model(qwen3_moe(), "nvfp4")
    save_pretrained(model, tmp_path / "ours")
    ours = load_file(tmp_path / "ours" / "model.safetensors")
    refused(fuse_projections(copy.deepcopy(model)), ours, "q_proj.* has been fused")
    refused(
        copy.deepcopy(model).to("meta"),
        {k: v for k, v in ours.items() if "experts" in k},
        "from_pretrained",
    )
    name = "model.layers.0.self_attn.o_proj.weight_global_scale"
    refused(model, {name: ours[name] * 2}, "comes with no codes")
    name = "model.layers.0.mlp.experts.1.up_proj.weight_scale"
    refused(model, {name: ours[name][:1]}, r"must fill torch\.uint8 \[32, 4\]")

    export(qwen3_moe(), tmp_path / "theirs", modelopt, "nvfp4")
    theirs = load_file(tmp_path / "theirs" / "model.safetensors")
    for part in ("self_attn", "experts"):
        state = {name: tensor for name, tensor in theirs.items() if part in name}
        refused(model, state, f"{part}.* load the folder with from_pretrained")


@pytest.mark.parametrize("make", [llama, mixtral])
def test_trainer(make, tmp_path):
    pytest.importorskip("accelerate")
    start = quantize_model(make(), "nvfp4")
    data = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(80, (8, 12))]

    def train(folder, resume=None, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            use_cpu=True,
            report_to=[],
            **options,
        )
        trainer = transformers.Trainer(
            copy.deepcopy(start), arguments, train_dataset=data, eval_dataset=data
        )
        trainer.train(resume)
        return trainer

    straight = train("straight").evaluate()["eval_loss"]
    resumed = train("resumed", str(tmp_path / "straight" / "checkpoint-2"))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(straight, rel=1e-5)
    best = train("best", load_best_model_at_end=True, eval_strategy="steps", eval_steps=2)
    assert best.evaluate()["eval_loss"] == pytest.approx(best.state.best_metric, rel=1e-5)
