"""diffusers' `from_pretrained` and `save_pretrained`, and `Fp4Config`."""

import copy
import pickle

import pytest
import torch
from exporters import modelopt, settings_of
from precisions import precisions_of
from safetensors.torch import save_file
from tiny_diffusion import FAMILIES, assert_same_sample, diffusers, flux, sample, wan
from tiny_models import edit_json, files_in, packed_names, rounded_copy
from vocabulary import assert_equal

from torch_fp4 import quantize_model
from torch_fp4.integrations.diffusers import Fp4Config

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize(("format", "shard"), [("nvfp4", "20KB"), ("mxfp4", "1GB")])
def test_saving_goes_round(make, format, shard, tmp_path, device):
    original, inputs = make()
    packed = quantize_model(copy.deepcopy(original).to(device), format)
    twin = rounded_copy(original, packed_names(packed), format)
    assert_same_sample(packed, twin, inputs)
    for folder in (tmp_path / "first", tmp_path / "second"):
        packed.save_pretrained(folder, max_shard_size=shard)
        assert "quantization_config" not in packed.config
        loaded, info = type(packed).from_pretrained(
            folder, device_map=device, output_loading_info=True
        )
        assert not any(info.values())
        assert packed_names(loaded) == packed_names(packed) != []
        assert_same_sample(loaded, twin, inputs)
        packed = loaded
    assert_same_sample(pickle.loads(pickle.dumps(loaded)), twin, inputs)


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (None, {}),
        (torch.bfloat16, {}),
        (torch.float16, {"format": "mxfp4", "rule": "floor", "skip": "proj_out"}),
    ],
)
def test_fp4config_gives_the_bytes_of_quantize_model(make, dtype, options, tmp_path, device):
    original, inputs = make()
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    where = {"torch_dtype": dtype, "device_map": device}
    load = type(original).from_pretrained
    loaded = load(tmp_path, quantization_config=Fp4Config(**options), **where)
    expected = quantize_model(load(tmp_path, **where), **({"format": "nvfp4"} | options))
    assert packed_names(loaded)
    assert_equal(loaded.state_dict(), expected.state_dict())
    assert_equal(sample(loaded, inputs), sample(expected, inputs))


def test_what_a_model_keeps_in_float32_stays_so(tmp_path):
    packed = quantize_model(wan()[0], "nvfp4")
    packed.save_pretrained(tmp_path)
    loaded = diffusers.AutoModel.from_pretrained(str(tmp_path), torch_dtype=torch.bfloat16)
    assert loaded.dtype == loaded.proj_out.bias.dtype == torch.bfloat16
    for name in ("condition_embedder.time_embedder.linear_2.weight", "blocks.0.scale_shift_table"):
        assert_equal(loaded.get_parameter(name), packed.get_parameter(name))
    scales = [each.proj_out.weight_global_scale for each in (loaded, packed)]
    torch.testing.assert_close(*scales, rtol=2e-7, atol=0)


def test_a_folder_of_modelopt_with_an_fp8_layer(tmp_path):
    twin, inputs = flux()
    tensors = dict(twin.state_dict())
    for name, weight in twin.state_dict().items():
        if weight.dim() == 2 and "attn" in name:
            encoded, values = modelopt(name, weight.shape, "nvfp4")
            tensors |= encoded
            weight.copy_(values)
    codes = torch.randn(16, 32).to(torch.float8_e4m3fn)
    twin.state_dict()["proj_out.weight"].copy_(0.3 * codes.float())
    tensors |= {"proj_out.weight": codes, "proj_out.weight_scale": torch.tensor(0.3)}
    twin.save_config(tmp_path)
    save_file(tensors, tmp_path / WEIGHTS)
    settings = settings_of(modelopt, "nvfp4")
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    assert_same_sample(type(twin).from_pretrained(tmp_path), twin, inputs)
    w4a4 = type(twin).from_pretrained(tmp_path, quantization_config=Fp4Config(quantize_x=True))
    layer = w4a4.transformer_blocks[0].attn.to_q
    assert layer.quantize_x
    assert layer.input_global_scale == 0.25
    halved = type(twin).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).proj_out
    assert (halved.format, halved.weight.nbytes) == ("fp8_tensor", 16 * 32)
    assert torch.equal(halved.weight_scale, torch.tensor([0.3]))
    places = {name: "disk" if name == "proj_out" else "cpu" for name, _ in twin.named_children()}
    offloaded = type(twin).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert_same_sample(offloaded, twin, inputs)


def test_saving_with_a_compiled_block_and_layer(tmp_path):
    original, inputs = flux()
    packed = quantize_model(copy.deepcopy(original), "nvfp4")
    twin = rounded_copy(original, packed_names(packed), "nvfp4")
    for name in ("transformer_blocks.0", "x_embedder"):
        packed.set_submodule(name, torch.compile(packed.get_submodule(name), backend="eager"))
    packed.save_pretrained(tmp_path)
    assert_same_sample(type(twin).from_pretrained(tmp_path), twin, inputs)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_groups_on_disk_are_not_read(level, tmp_path):
    packed = quantize_model(flux()[0], "mxfp4")
    options = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path / "groups")}
    packed.enable_group_offload(torch.device("cpu"), offload_type=level, **options)
    for reading in (
        lambda: packed.save_pretrained(tmp_path / "saved"),
        lambda: quantize_model(packed, "mxfp4"),
        packed.dequantize,
        packed.fuse_lora,
        packed.unfuse_lora,
    ):
        with pytest.raises(ValueError, match="group offloading has moved to disk"):
            reading()
    assert not (tmp_path / "saved").exists()


def test_offloading_to_disk(tmp_path):
    original, inputs = flux()
    packed = quantize_model(original, "nvfp4")
    packed.save_pretrained(tmp_path)
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in packed.named_children()}
    loaded = type(packed).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert_same_sample(loaded, packed, inputs)
    with pytest.raises(ValueError, match="offloaded"):
        loaded.save_pretrained(tmp_path / "again")


def test_float_checkpoints_are_left_to_diffusers(tmp_path):
    original, _ = flux()
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    loaded = type(original).from_pretrained(tmp_path)
    assert not hasattr(loaded, "hf_quantizer")
    assert_equal(loaded.state_dict(), original.state_dict())


def test_saving_replaces_an_earlier_model_whole(tmp_path):
    original, inputs = flux()
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / "notes.txt").touch()
    load = type(original).from_pretrained
    packed = load(tmp_path, quantization_config=Fp4Config())
    packed.save_pretrained(tmp_path)
    assert set(files_in(tmp_path)) == {"config.json", "notes.txt", WEIGHTS}
    assert_same_sample(load(tmp_path), packed, inputs)
    for shard in ("20KB", "1GB"):
        packed.save_pretrained(tmp_path / "b", variant="fp4", max_shard_size=shard)
        assert_same_sample(load(tmp_path / "b", variant="fp4"), packed, inputs)


def add_adapter(model):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["to_q"]))


def scale_by_row(model):
    model.proj_out.weight_global_scale = torch.rand(model.proj_out.out_features) + 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (add_adapter, {}, "must have no adapter"),
        (scale_by_row, {}, "differs by row"),
        (lambda model: model.register_to_config(num_layers=2), {}, "would not load again"),
        (None, {"safe_serialization": False}, "only as safetensors"),
        (None, {"variant": "fp4"}, "another variant"),
        (None, {"max_shard_size": "much"}, "Unit"),
    ],
)
def test_a_failed_save_replaces_nothing(change, options, message, tmp_path):
    model, _ = flux()
    model.save_pretrained(tmp_path)
    before = files_in(tmp_path)
    quantize_model(model, "nvfp4")
    if change:
        change(model)
    with pytest.raises((ValueError, FileExistsError), match=message):
        model.save_pretrained(tmp_path, **options)
    assert files_in(tmp_path) == before


def test_an_unpickled_model_saves(tmp_path, fresh_python):
    model, inputs = flux()
    torch.save(quantize_model(model, "nvfp4"), tmp_path / "whole.pt")
    loading = f"torch.load({str(tmp_path / 'whole.pt')!r}, weights_only=False)"
    fresh_python(f"import torch; {loading}.save_pretrained({str(tmp_path / 'saved')!r})")
    assert_same_sample(type(model).from_pretrained(tmp_path / "saved"), model, inputs)


def test_saving_needs_no_import(tmp_path, fresh_python):
    flux()[0].save_pretrained(tmp_path)
    program = f"""
        import diffusers, torch_fp4
        load = diffusers.FluxTransformer2DModel.from_pretrained
        folder = {str(tmp_path)!r}
        torch_fp4.quantize_model(load(folder), "nvfp4").save_pretrained(folder)
        try:
            load(folder)
        except ValueError as error:
            print(error)
    """
    assert "Unknown quantization type" in fresh_python(program)
    assert packed_names(diffusers.AutoModel.from_pretrained(str(tmp_path)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 5000}, "over the limit of 4096"),
        ({"rope_max_seq_len": 10**9}, "tables of .* over the limit"),
        ({"notes": "x" * 2**25}, "bytes, over the limit"),
        ({"num_layers": 2}, "has no blocks.1"),
        ({"ffn_dim": 128}, "config implies"),
    ],
)
def test_a_bad_config_is_refused(change, message, tmp_path):
    quantize_model(wan()[0], "nvfp4").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        diffusers.WanTransformer3DModel.from_pretrained(tmp_path)


def test_rotations_are_refused(tmp_path):
    quantize_model(wan()[0], "nvfp4").save_pretrained(tmp_path)
    rotation = {"type": "hadamard", "head_dim": 16, "apply": [{"location": "input"}]}
    more = {"transform_config": {"config_groups": {"v": rotation}}}
    edit_json(tmp_path / "config.json", lambda config: config["quantization_config"].update(more))
    with pytest.raises(ValueError, match="transform_config"):
        diffusers.WanTransformer3DModel.from_pretrained(tmp_path)


def test_fp4config_is_a_value():
    config = Fp4Config("mxfp4", skip="norm", layout="comfyui")
    assert Fp4Config.from_dict(config.to_dict()) == config != Fp4Config()
    assert "mxfp4" in repr(config)
    with pytest.raises(ValueError, match="layout must be"):
        Fp4Config(layout="bfl")


def test_precision_applies_to_any_checkpoint_and_is_not_saved(tmp_path, caplog):
    (model, inputs), config = flux(), Fp4Config(precision="fp8")
    model.save_pretrained(tmp_path / "float")
    for source, target in (("float", "packed"), ("packed", "again")):
        model = type(model).from_pretrained(tmp_path / source, quantization_config=config)
        assert precisions_of(sample, model, inputs) == {"fp8"}
        model.save_pretrained(tmp_path / target)
        assert '"precision"' not in (tmp_path / target / "config.json").read_text()
    assert "quantised already" not in caplog.text
    assert precisions_of(sample, type(model).from_pretrained(tmp_path / target), inputs) == {
        "exact"
    }
