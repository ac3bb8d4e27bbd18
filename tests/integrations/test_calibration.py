"""`quantize_model(..., calibration=...)` on transformers' and diffusers' models."""

import copy

import pytest
import torch
from tiny_families import float_model
from tiny_models import SIZES, assert_same_logits, gpt2, llama, llava, mixtral, transformers

import torch_fp4
from benchmarks import calibration_speed
from torch_fp4._models.calibration import borrowing, fitting, sampling
from torch_fp4._models.calibration.batches import read_batches
from torch_fp4._models.calibration.replay import Stack
from torch_fp4._models.comparison import compare

_EXPERTS = {"num_experts_per_tok": 2, "head_dim": 16}


def llama4(**settings):
    sizes = SIZES | _EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 64}
    return transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes | settings)).eval()


def calibrated(model, format="nvfp4", calibration="auto", **options):
    return torch_fp4.quantize_model(
        copy.deepcopy(model), format, calibration=calibration, **options
    )


def tokens(count=12):
    return torch.randint(3, SIZES["vocab_size"], (count, 64))


def differing(first, second):
    theirs = second.state_dict()
    ours = first.state_dict().items()
    return [name for name, each in ours if not torch.equal(each.cpu(), theirs[name].cpu())]


def divergence_ratio(model, quantized, format="nvfp4", **options):
    """Against the data-free rule."""
    plain, text = calibrated(model, format, None, **options), tokens(8)
    return compare(model, quantized, text).kl / compare(model, plain, text).kl


@pytest.mark.parametrize(
    ("make", "format", "options"),
    [
        (llama, "nvfp4", {}),
        (llama, "mxfp4", {"skip": "o_proj"}),
        (gpt2, "nvfp4", {}),
        (lambda: float_model("gemma3_text"), "nvfp4", {}),
        (lambda: float_model("qwen2_moe"), "nvfp4", {}),
        (lambda: float_model("gpt_oss"), "mxfp4", {"skip": "self_attn"}),
        (llama4, "nvfp4", {"skip": ["self_attn", "shared_expert"]}),
    ],
)
def test_calibration_beats_the_data_free_rule(make, format, options, caplog):
    model = make()
    quantized = calibrated(model, format, tokens(24).split(8), **options)
    assert divergence_ratio(model, quantized, format, **options) < 0.85
    assert "cannot be run" not in caplog.text
    assert "without calibration" not in caplog.text


@pytest.mark.parametrize(
    ("family", "writers"), [("llama", ["o_proj", "down_proj"]), ("gemma2", [])]
)
@torch.no_grad()
def test_a_layer_is_understood_by_running_it(family, writers):
    """Gemma normalises each output before it adds it to the residual stream."""
    model = float_model(family).bfloat16()
    names = {name for name, _ in model.named_modules() if name.endswith("_proj")}
    plan = Stack.find(model, names, read_batches(model, [tokens(2)]), None).plans[1]
    stages = [[name.split(".")[-1].removesuffix("_proj") for name in each] for each in plan.stages]
    assert stages == [["q", "k", "v"], ["o"], ["gate", "up"], ["down"]]
    assert [name.split(".")[-1] for name in plan.writers] == writers


def test_a_seed_decides_the_result_and_nothing_else_does(device, capsys):
    model, state = llama(num_hidden_layers=1).to(device), torch.get_rng_state()
    first = calibrated(model, progress=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert "Calibrating: 100%" in capsys.readouterr().err
    model.generation_config.update(do_sample=True, repetition_penalty=2.0, eos_token_id=5)
    text = sampling.calibration_text(model.train(), 8 * 96, 0)
    assert not differing(first, calibrated(model, calibration=[text]))
    assert model.generation_config.repetition_penalty == 2.0
    assert differing(first, calibrated(model, seed=1))


def test_sampled_text_follows_the_model():
    model = llama(max_position_embeddings=8)
    text = sampling.calibration_text(model, 8 * 512, 0)
    with torch.no_grad():
        predicted = model(text).logits[:, 1:-1].log_softmax(-1)
    surprise = -predicted.gather(2, text[:, 2:, None]).mean()
    assert abs(surprise + (predicted.exp() * predicted).sum(2).mean()) < 0.08
    assert 256 <= (text[:, 0] == model.config.bos_token_id).sum() < 270
    assert not torch.equal(text, sampling.held_out_text(model, 8 * 512, 0))


def test_every_form_of_a_batch_gives_the_same_model():
    model, ids = llama(num_hidden_layers=1), tokens(2)
    expected = calibrated(model, calibration=ids.split(1))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids))
    rows = ({"input_ids": each, "attention_mask": [1] * 64} for each in ids.tolist())
    for form in (ids, ids.tolist(), loader, rows):
        assert not differing(calibrated(model, calibration=form), expected)
    with pytest.raises(ValueError, match=r"batch 1 of calibration .* from 0 to 79, got 80"):
        calibrated(model, calibration=[[1, 2], [3, 80]])


@pytest.mark.parametrize("make", [mixtral, llama4])
def test_padding_is_left_out(make):
    model, ids = make(num_hidden_layers=1), tokens(4)
    mask = (torch.arange(64) < torch.tensor([[64], [40], [9], [50]])).long()
    first, second = (
        calibrated(
            model, calibration={"input_ids": ids.where(mask > 0, pad), "attention_mask": mask}
        )
        for pad in (0, 7)
    )
    assert not differing(first, second)


def test_token_ids_of_any_integer_type_and_of_no_other():
    model, ids = llama(num_hidden_layers=1), tokens(2)
    expected = calibrated(model, calibration=[ids])
    for batch in (ids.to(torch.uint16).numpy(), {"input_ids": ids.short()}):
        assert not differing(calibrated(model, calibration=[batch]), expected)
    with pytest.raises(ValueError, match="batch 0 of calibration must hold token ids, which are"):
        calibrated(model, calibration=[{"input_ids": ids.float()}])


def test_a_generator_may_refill_one_tensor():
    model, batches, buffer = llama(num_hidden_layers=1), tokens(3).split(1), tokens(1)
    refilled = (transformers.BatchEncoding({"input_ids": buffer.copy_(each)}) for each in batches)
    assert not differing(*(calibrated(model, calibration=each) for each in (refilled, batches)))


def test_a_row_may_have_a_class_as_its_label():
    model = transformers.LlamaForSequenceClassification(llama(num_hidden_layers=1).config)
    ids = tokens(1)[0]
    expected = calibrated(model, calibration=[ids])
    for label in (1, torch.tensor(1)):
        row = {"input_ids": ids, "labels": label}
        assert not differing(calibrated(model, calibration=[row]), expected)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"text": "w4"}, r"GPT2LMHeadModel fails on batch 1 of calibration \(text: str\)"),
        (torch.ones(2, 8), r"fails on batch 1 of calibration \(float32 \[2, 8\]\)"),
        ([4] * 1025, "batch 1 of calibration must hold sequences of at most 1024 tokens, got 1025"),
        ({"input_ids": [4], "past_key_values": ()}, "batch 1 .* must not have past_key_values"),
    ],
)
def test_a_batch_that_the_model_cannot_take_is_named(batch, words):
    with pytest.raises(ValueError, match=words):
        calibrated(gpt2(), calibration=[tokens(1), batch])


def test_rotary_positions_may_pass_the_context():
    model, batches = llama(num_hidden_layers=1), [tokens(1)]
    expected = calibrated(model, calibration=batches)
    model.config.max_position_embeddings = 8
    assert not differing(calibrated(model, calibration=batches), expected)


def test_batches_with_an_image_and_without(caplog):
    """Llama 3.2 Vision passes over its cross-attention layers when there is no image."""
    layers = {"num_hidden_layers": 3, "cross_attention_layers": [1]}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.MllamaForCausalLM(
        transformers.MllamaTextConfig(**SIZES | layers | special)
    )
    batches = [{"input_ids": tokens(2), "cross_attention_states": torch.randn(2, 5, 64)}, tokens(2)]
    orders = (calibrated(model, calibration=each) for each in (batches, batches[::-1]))
    assert not differing(*orders)
    assert "without calibration" not in caplog.text


def test_an_expert_with_no_tokens_gets_the_data_free_rule(monkeypatch):
    model = mixtral(num_hidden_layers=1, num_local_experts=8)
    ours, plain = (calibrated(model, "nvfp4", each) for each in ([[5, 6]], None))
    codes = [each.model.layers[0].mlp.experts.down.state_dict()["weight"] for each in (ours, plain)]
    assert 4 <= sum(map(torch.equal, *codes)) <= 6
    assert divergence_ratio(model, ours) < 1.3
    monkeypatch.setattr(fitting, "_ELEMENTS_PER_BATCH", 1)
    assert not differing(calibrated(model, "nvfp4", [[5, 6]]), ours)


def test_w4a4_is_saved_with_its_input_scales(tmp_path, caplog):
    model = calibrated(llama(), calibration=[tokens()], quantize_x=True)
    attention = model.model.layers[1].self_attn
    assert attention.q_proj.input_global_scale == attention.v_proj.input_global_scale
    caplog.clear()
    torch_fp4.save_pretrained(model, tmp_path)
    assert not caplog.text
    loaded = torch_fp4.from_pretrained(tmp_path, quantize_x=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=2**-22, atol=0)


def test_a_vision_tower_that_text_does_not_reach(caplog, tmp_path):
    model = calibrated(llava())
    assert "no batch reached it): model.vision_tower" in caplog.text
    torch_fp4.save_pretrained(model, tmp_path)
    assert_same_logits(torch_fp4.from_pretrained(tmp_path), model)


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(vocab_size=80, d_model=64, d_ff=64, d_kv=16, num_layers=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    held_out, *batches = (
        {"input_ids": tokens(4), "decoder_input_ids": tokens(4)} for _ in range(3)
    )
    with pytest.raises(ValueError, match="needs a causal language model"):
        calibrated(model)
    models = model, calibrated(model, calibration=batches), calibrated(model, calibration=None)
    expected, ours, plain = (each(**held_out).logits for each in models)
    assert (ours - expected).norm() < 0.9 * (plain - expected).norm()


def test_a_diffusion_model(caplog):
    from tiny_diffusion import flux

    def inputs():
        """White noise would leave nothing to learn. Real inputs keep to few directions."""
        wide = ("hidden_states", "encoder_hidden_states", "pooled_projections")
        return (
            example
            | {
                name: torch.randn(8, *example[name].shape[1:-1], 4)
                @ basis[:, : example[name].shape[-1]]
                for name in wide
            }
            | {"timestep": torch.rand(8)}
        )

    (model, example), basis = flux(), torch.randn(4, 32)
    model = model.from_config(model.config, num_layers=2).eval()
    held_out, *batches = (inputs() for _ in range(5))
    models = model, calibrated(model, calibration=batches), calibrated(model, calibration=None)
    assert "FluxTransformer2DModel cannot be run one at a time" in caplog.text
    expected, ours, plain = (each(**held_out).sample for each in models)
    assert (ours - expected).norm() < 0.9 * (plain - expected).norm()


def test_a_model_that_accelerate_has_placed():
    model, batches = llama(num_hidden_layers=1), [tokens(2)]
    expected = calibrated(model, calibration=batches)
    pytest.importorskip("accelerate").dispatch_model(
        model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True
    )
    with pytest.raises(ValueError, match="device must be None for a model that accelerate"):
        torch_fp4.quantize_model(model, "nvfp4", calibration=batches, device="cpu")
    assert not differing(torch_fp4.quantize_model(model, "nvfp4", calibration=batches), expected)


def test_an_offloaded_model_is_refused():
    model = pytest.importorskip("accelerate").cpu_offload(llama(), "cpu")
    with pytest.raises(ValueError, match="load the model on the CPU, and pass device="):
        torch_fp4.quantize_model(model, "nvfp4", calibration="auto")


@pytest.mark.cuda
@pytest.mark.parametrize("make", [llava, mixtral])
def test_a_model_on_the_host_is_calibrated_on_a_gpu(make, monkeypatch):
    model = make()
    expected = calibrated(copy.deepcopy(model).cuda())
    monkeypatch.setattr(borrowing, "_SHARE_FOR_WEIGHTS", 0)  # no layer stays on the GPU
    visited = calibrated(model, device="cuda")
    assert {each.device.type for each in (*visited.parameters(), *visited.buffers())} == {"cpu"}
    assert not differing(visited, expected)
    assert divergence_ratio(model, visited) < 0.9


def test_the_speed_benchmark(capsys):
    calibration_speed.main(["--tiny", "--layers", "1"])
    assert "step='calibrating nvfp4', layers=1, tokens=768" in capsys.readouterr().out


def test_sampled_text_fits_a_context_that_goes_by_another_name():
    config = transformers.MptConfig(
        d_model=32, n_heads=2, n_layers=1, max_seq_len=24, vocab_size=64
    )
    text = sampling.calibration_text(transformers.MptForCausalLM(config), tokens=48, seed=0)
    assert text.shape == (2, 24)
