"""`torch_fp4.nn.Linear`."""

import copy
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from vocabulary import SCALE_DTYPE, UNIT_CODES, assert_all, assert_equal, each_format

import torch_fp4
from torch_fp4.nn import Linear

each_mode = pytest.mark.parametrize("quantize_x", [False, True], ids=["weight_only", "w4a4"])


def random_layer(format, device="cpu", quantize_x=False):
    layer = Linear.from_float(torch.nn.Linear(64, 24, device=device), format)
    layer.quantize_x = quantize_x
    return layer


def values_of(layer):
    return torch.ops.fp4.dequantize(
        layer.weight, layer.weight_scale, layer.weight_global_scale, format=layer.format
    )


def assert_is_product(actual, x, layer):
    """The tolerance is a share of each row's own size, so that a small row counts too."""
    expected = F.linear(x.double(), values_of(layer).double(), layer.bias.double())
    size = expected.square().mean(-1, keepdim=True).sqrt()
    assert actual.shape == expected.shape
    assert ((actual.double() - expected).abs() <= 1e-3 * size).all()


@each_format
@pytest.mark.parametrize("rows", [(), (0,), (5,), (2, 3)])
def test_weight_only(format, rows, device):
    original = torch.nn.Linear(64, 24, device=device)
    layer, x = Linear.from_float(original, format), torch.randn(*rows, 64, device=device)
    expected = torch_fp4.quantize(original.weight, format, rule="search")
    assert_equal(values_of(layer), expected.dequantize())
    assert_equal(layer.bias, original.bias)
    assert layer.bias.data_ptr() != original.bias.data_ptr()
    assert_is_product(layer(x), x, layer)


@each_format
@pytest.mark.parametrize("typed", [False, True])
def test_from_quantized_holds_the_tensors_as_they_are(format, typed, device):
    weight = torch_fp4.quantize(torch.randn(24, 64, device=device), format)
    if typed:
        codes, scale = weight.codes.view(torch.float4_e2m1fn_x2), weight.scale
        weight = dataclasses.replace(weight, codes=codes, scale=scale.view(SCALE_DTYPE[format]))
    bias, x = torch.randn(24, device=device), torch.randn(3, 64, device=device)
    layer = Linear.from_quantized(weight, bias)
    held, given = (layer.weight, layer.weight_scale, layer.bias), (weight.codes, weight.scale, bias)
    assert [each.data_ptr() for each in held] == [each.data_ptr() for each in given]
    assert_equal(values_of(layer), weight.dequantize())
    assert_is_product(layer(x), x, layer)
    twin = Linear(64, 24, format=format, device=device)
    twin.load_state_dict(layer.state_dict())
    assert_equal(twin(x), layer(x))
    assert Linear.from_quantized(weight, twin.bias).bias is twin.bias
    assert Linear.from_quantized(weight).bias is None


@pytest.mark.parametrize(
    ("global_scale", "factor"), [(None, 1), ([2.0], 2), ([1.0, 2.0, 4.0], [1, 2, 4])]
)
def test_from_quantized_takes_each_form_of_global_scale(global_scale, factor):
    codes, scale = (torch.full(*each).byte() for each in (((3, 8), UNIT_CODES), ((3, 1), 0x38)))
    global_scale = global_scale and torch.tensor(global_scale)
    layer = Linear.from_quantized(torch_fp4.Quantized(codes, scale, global_scale, "nvfp4"))
    assert_all(layer(torch.ones(16)) / 16, factor)
    Linear(16, 3, bias=False, format="nvfp4").load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "int4"}, "format must be 'nvfp4' or 'mxfp4'"),
        ({"format": "mxfp4"}, r"weight.scale must have shape \[8, 2\] for mxfp4"),
        ({"codes": torch.zeros(8, 32)}, "weight.codes must be uint8 or float4_e2m1fn_x2"),
        ({"codes": torch.zeros(2, 4, 32).byte()}, r"weight.codes must be \[out, in/2\]"),
        ({"scale": torch.zeros(8, 4)}, "weight.scale must be float8_e4m3fn"),
        ({"scale": torch.zeros(8, 4, device="meta").byte()}, "weight.scale must be on the device"),
        ({"scale": torch.zeros(8, 2).byte(), "format": "mxfp4"}, "must be None for mxfp4"),
        ({"global_scale": torch.ones(3)}, "weight.global_scale must have one element"),
        ({"global_scale": 2.0}, "weight.global_scale must be a tensor, got float"),
        ({"bias": torch.zeros(7)}, r"bias must have shape \[8\], got \[7\]"),
        ({"bias": torch.zeros(8).long()}, "bias must be bfloat16, float16 or float32"),
        ({"bias": torch.zeros(8, device="meta")}, "bias must be on the device"),
        ({"bias": True}, "bias must be a tensor or None, got bool"),
    ],
)
def test_from_quantized_refusals(change, message):
    fields = vars(torch_fp4.quantize(torch.randn(8, 64), "nvfp4")) | change
    bias = fields.pop("bias", None)
    with pytest.raises((ValueError, TypeError), match=message):
        Linear.from_quantized(torch_fp4.Quantized(**fields), bias)


@each_format
def test_w4a4_rounds_each_row_by_itself(format, device):
    layer, x = random_layer(format, device, quantize_x=True), torch.randn(4, 64, device=device)
    layer.bias.data.zero_()  # it would hide the small row
    x[1] *= 1e-6
    x[2] = 0
    rounded = torch.stack([torch_fp4.quantize(row, format).dequantize() for row in x])
    assert_is_product(layer(x), rounded, layer)
    x[3] *= 1e6
    assert_is_product(layer(x)[:3], rounded[:3], layer)


def test_w4a4_uses_a_stored_input_scale(device):
    layer, x = random_layer("nvfp4", device, quantize_x=True), torch.randn(4, 64, device=device)
    scale = torch.tensor(1e-4, device=device)  # so small that x is clipped
    layer.load_state_dict(layer.state_dict() | {"input_global_scale": scale})
    rounded = torch.ops.fp4.dequantize(*torch.ops.fp4.quantize(x, "nvfp4", scale), scale)
    assert rounded.abs().max() < 0.3
    assert_is_product(layer(x), rounded, layer)


@torch.no_grad()
def test_no_grad_leaves_the_other_transforms_alone():
    layer, x = random_layer("nvfp4"), torch.randn(3, 64)
    assert_is_product(torch.vmap(layer)(x), x, layer)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        layer(forward_ad.make_dual(x, x))


def test_a_parametrised_bias():
    layer, x = random_layer("nvfp4"), torch.randn(3, 64)
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Softplus())
    assert_is_product(layer(x), x, layer)


def test_state():
    def state(layer):
        return {name: (*value.shape, value.dtype) for name, value in layer.state_dict().items()}

    assert state(Linear(64, 8, format="nvfp4", dtype=torch.float16)) == {
        "weight": (8, 32, torch.uint8),
        "weight_scale": (8, 4, torch.uint8),
        "bias": (8, torch.float16),
        "weight_global_scale": (torch.float32,),
    }
    assert state(Linear(64, 8, bias=False, format="mxfp4")) == {
        "weight": (8, 32, torch.uint8),
        "weight_scale": (8, 2, torch.uint8),
    }


@each_format
@pytest.mark.parametrize("cast", ["to", "type"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_changes_only_the_bias(format, cast, dtype):
    layer = random_layer(format)
    before = copy.deepcopy(layer.state_dict())
    getattr(torch.nn.Sequential(layer), cast)(dtype)
    assert_equal(dict(layer.state_dict()), before | {"bias": before["bias"].to(dtype)})


@each_format
def test_moving_and_casting_at_once(format, device):
    layer, x = random_layer(format), torch.randn(3, 64).bfloat16()
    moved = copy.deepcopy(layer).to(device, torch.bfloat16)
    assert_equal(values_of(moved).cpu(), values_of(layer))
    torch.testing.assert_close(moved(x.to(device)).cpu(), layer(x), rtol=0.02, atol=0.01)


@each_format
@each_mode
def test_copies(format, quantize_x):
    layer, x = random_layer(format, quantize_x=quantize_x), torch.randn(3, 64)
    expected, twin, file = layer(x), copy.deepcopy(layer), io.BytesIO()
    torch.save(layer.state_dict(), file)
    layer.reset_parameters()
    assert_all(layer(x), 0)
    assert_equal(twin(x), expected)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_equal(layer(x), expected)


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_construction_on_the_meta_device(format, assign):
    layer, x = random_layer(format), torch.randn(3, 64)
    with torch.device("meta"):
        empty = Linear(64, 24, format=format)
    assert empty(x.to("meta")).shape == (3, 24)
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict(), assign=assign)
    assert_equal(empty(x), layer(x))


@each_format
def test_typed_scales_load_as_their_bytes(format):
    layer, loaded = random_layer(format), Linear(64, 24, format=format)
    state = layer.state_dict()
    state["weight_scale"] = state["weight_scale"].view(SCALE_DTYPE[format])
    loaded.load_state_dict(state)
    assert_equal(loaded.weight_scale, layer.weight_scale)
    state["weight_scale"] = state["weight_scale"].float()
    with pytest.raises(ValueError, match=r"weight_scale must be uint8 or float8_.*, got float32"):
        loaded.load_state_dict(state)


def test_global_scale_per_row():
    layer, scales = Linear(64, 3, format="nvfp4"), torch.tensor([1.0, 2.0, 4.0])
    layer.weight.fill_(UNIT_CODES)
    layer.load_state_dict(layer.state_dict() | {"weight_global_scale": scales})
    assert_all(layer(torch.ones(64)), 64 * scales)
    with pytest.raises(RuntimeError, match="size mismatch for weight_global_scale"):
        layer.load_state_dict(layer.state_dict() | {"weight_global_scale": scales[:2]})


@each_format
def test_loading_keeps_every_address(format):
    layer, other = random_layer(format).bfloat16(), random_layer(format)
    addresses = [tensor.data_ptr() for tensor in layer.state_dict().values()]
    layer.load_state_dict(other.state_dict())
    assert [tensor.data_ptr() for tensor in layer.state_dict().values()] == addresses
    assert_equal(values_of(layer), values_of(other))


@pytest.mark.cuda
@each_format
@each_mode
def test_a_captured_graph_sees_loaded_weights(format, quantize_x):
    layer, other = (random_layer(format, "cuda", quantize_x) for _ in range(2))
    x, graph = torch.randn(3, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = layer(x)
    graph.replay()
    assert_equal(y, layer(x))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_equal(y, other(x))


@each_format
@each_mode
def test_compiles_into_one_graph(format, quantize_x):
    torch.compiler.reset()
    layer = random_layer(format, quantize_x=quantize_x)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(2, 64), torch.randn(300, 64)):
            assert_equal(compiled(x), layer(x))


@pytest.mark.cuda
def test_inductor_with_cuda_graphs():
    torch.compiler.reset()
    layer, x = random_layer("nvfp4", "cuda"), torch.randn(3, 64, device="cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):  # a warm-up, a capture and a replay
            layer.load_state_dict(random_layer("nvfp4").state_dict())
            assert_equal(compiled(x), layer(x))


@each_format
def test_lora_attaches(format, device):
    peft = pytest.importorskip("peft")
    layer, x = random_layer(format, device), torch.randn(3, 64, device=device)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(layer), config)
    down, up = (each for each in model.parameters() if each.requires_grad)
    torch.testing.assert_close(model(x), layer(x) + x @ down.T @ up.T)
    model(x).sum().backward()
    torch.testing.assert_close(up.grad, (x @ down.T).sum(0).expand(24, 4))


def test_refusals():
    with pytest.raises(ValueError, match="in_features must be a multiple of 32 for mxfp4, got 48"):
        Linear(48, 8, format="mxfp4")
    with pytest.raises(ValueError, match="format must be 'nvfp4' or 'mxfp4', got 'int4'"):
        Linear(64, 8, format="int4")
    with pytest.raises(ValueError, match="must have a float weight, got one in nvfp4"):
        Linear.from_float(random_layer("nvfp4"), "mxfp4")
    with pytest.raises(TypeError, match="weight must be a Quantized, got Tensor"):
        Linear.from_quantized(torch.randn(8, 64))
    with pytest.raises(TypeError, match="got Conv1d"):
        Linear.from_float(torch.nn.Conv1d(64, 8, 1), "mxfp4")
