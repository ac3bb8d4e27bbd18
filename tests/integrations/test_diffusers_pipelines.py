"""Whole pipelines whose transformer is packed."""

import copy

import pytest
import torch
from tiny_diffusion import FAMILIES, assert_same_sample, diffusers, flux, flux2, qwen_image, wan
from tiny_models import files_in, packed_names, rounded_copy

from torch_fp4 import quantize_model
from torch_fp4.integrations.diffusers import Fp4Config

pytest.importorskip("peft")


def pipeline_of(make):
    """A float pipeline with no text encoder, and the arguments of a call."""
    transformer, _ = make()
    parts = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "transformer": transformer}
    parts |= {"text_encoder": None, "tokenizer": None}
    call = {"prompt_embeds": torch.randn(1, 4, 32), "height": 16, "width": 16, "output_type": "pt"}
    image = {"block_out_channels": (8,), "norm_num_groups": 4, "latent_channels": 4}
    video = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
    video |= {"temperal_downsample": [False], "latents_mean": [0] * 4, "latents_std": [1] * 4}
    if make is flux:
        vae = diffusers.AutoencoderKL(**image, shift_factor=0.1)
        pipeline = diffusers.FluxPipeline(**parts, vae=vae, text_encoder_2=None, tokenizer_2=None)
        call["pooled_prompt_embeds"] = torch.randn(1, 32)
    elif make is flux2:
        blocks = {
            "down_block_types": ["DownEncoderBlock2D"],
            "up_block_types": ["UpDecoderBlock2D"],
        }
        vae = diffusers.AutoencoderKLFlux2(**image, **blocks)
        pipeline = diffusers.Flux2Pipeline(**parts, vae=vae.eval())
    elif make is wan:
        pipeline = diffusers.WanPipeline(**parts, vae=diffusers.AutoencoderKLWan(**video))
        call |= {"num_frames": 1, "guidance_scale": 1.0}
    else:
        assert make is qwen_image
        vae = diffusers.AutoencoderKLQwenImage(**video)
        pipeline = diffusers.QwenImagePipeline(**parts, vae=vae)
        call["true_cfg_scale"] = 1.0
    return pipeline, call


def packed_and_twin(make):
    pipeline, call = pipeline_of(make)
    twin = copy.deepcopy(pipeline)
    names = packed_names(quantize_model(pipeline.transformer, "nvfp4"))
    twin.transformer = rounded_copy(twin.transformer, names, "nvfp4")
    return pipeline, twin, call


def picture(pipeline, call):
    device = pipeline._execution_device
    call = {key: each.to(device) if torch.is_tensor(each) else each for key, each in call.items()}
    generator = torch.Generator().manual_seed(0)
    # cuDNN would otherwise round the inputs of the VAE's convolutions.
    with torch.backends.cudnn.flags(allow_tf32=False):
        return pipeline(**call, num_inference_steps=2, generator=generator)[0].cpu()


def assert_same_picture(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def lora_for(pipeline):
    layers = [name for name, _ in pipeline.transformer.named_modules() if name.endswith("to_out.0")]
    return {
        f"transformer.{layer}.lora_{side}.weight": 2 * torch.randn(shape)
        for layer in layers
        for side, shape in (("A", (4, 32)), ("B", (32, 4)))
    }


def reload(pipeline, folder, **options):
    absent = {name: None for name, part in pipeline.components.items() if part is None}
    return type(pipeline).from_pretrained(folder, **absent, **options)


@pytest.mark.parametrize("make", FAMILIES)
def test_saved_loaded_offloaded_and_adapted(make, tmp_path, device):
    packed, twin, call = packed_and_twin(make)
    packed.save_pretrained(tmp_path)
    loaded, lora, plain = reload(packed, tmp_path), lora_for(twin), picture(twin, call)
    assert packed_names(loaded.transformer) == packed_names(packed.transformer)
    for pipeline in (loaded, twin):
        pipeline.load_lora_weights(dict(lora))
    loaded.enable_model_cpu_offload(device=device)
    adapted = picture(twin, call)
    assert (adapted - plain).abs().max() > 5e-3
    assert_same_picture(picture(loaded, call), adapted)
    loaded.unload_lora_weights()
    assert_same_picture(picture(loaded, call), plain)


@pytest.mark.parametrize("way", ["sequential", "block_level", "leaf_level", "disk"])
def test_finer_offloading(way, device, tmp_path):
    packed, twin, call = packed_and_twin(flux)
    if way == "sequential" and device == "cpu":
        # The pipeline's method would name "cpu:0", on which accelerate fails for any model.
        for part in (packed.transformer, packed.vae):
            pytest.importorskip("accelerate").cpu_offload(part, "cpu")
    elif way == "sequential":
        packed.enable_sequential_cpu_offload(device=device)
    else:
        options = (
            {"offload_to_disk_path": str(tmp_path)} if way == "disk" else {"offload_type": way}
        )
        packed.enable_group_offload(torch.device(device), num_blocks_per_group=1, **options)
    for _ in range(2):
        assert_same_picture(picture(packed, call), picture(twin, call))


@pytest.mark.parametrize("make", FAMILIES)
def test_a_transformer_compiles_whole(make, device):
    original, inputs = make()
    packed = quantize_model(copy.deepcopy(original).to(device), "nvfp4")
    torch.compiler.reset()
    packed.compile(fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    assert_same_sample(packed, rounded_copy(original, packed_names(packed), "nvfp4"), inputs)


def test_a_compiled_pipeline_with_a_lora_and_offloading(device):
    packed, twin, call = packed_and_twin(flux)
    lora = lora_for(twin)
    for pipeline in (packed, twin):
        pipeline.load_lora_weights(dict(lora))
    packed.enable_model_cpu_offload(device=device)
    torch.compiler.reset()
    packed.transformer.compile(backend="inductor" if device == "cuda" else "aot_eager")
    assert_same_picture(picture(packed, call), picture(twin, call))


def test_quantising_as_a_pipeline_loads(tmp_path):
    pipeline, call = pipeline_of(flux)
    pipeline.save_pretrained(tmp_path)
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": Fp4Config()})
    loaded = reload(pipeline, tmp_path, quantization_config=config)
    quantize_model(pipeline.transformer, "nvfp4")
    assert packed_names(loaded.transformer) == packed_names(pipeline.transformer)
    assert_same_picture(picture(loaded, call), picture(pipeline, call))


def test_a_refused_pipeline_replaces_none_of_its_parts(tmp_path):
    pipeline_of(flux)[0].save_pretrained(tmp_path)
    before = files_in(tmp_path)
    packed, _, _ = packed_and_twin(flux)
    packed.load_lora_weights(lora_for(packed))
    with pytest.raises(ValueError, match="must have no adapter"):
        packed.save_pretrained(tmp_path)
    assert files_in(tmp_path) == before


def test_a_lora_cannot_widen_a_packed_layer():
    packed, twin, call = packed_and_twin(flux)
    shapes = {"A": (4, 32), "B": (32, 4)}
    lora = {f"transformer.x_embedder.lora_{x}.weight": torch.randn(shapes[x]) for x in "AB"}
    with pytest.raises(ValueError, match="skip='x_embedder'"):
        packed.load_lora_weights(lora)
    assert_same_picture(picture(packed, call), picture(twin, call))
