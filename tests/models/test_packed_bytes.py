"""Code that takes a layer's bytes for numbers is stopped, and code that wants bytes is not."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from tiny_experts import random_experts
from tiny_models import llama, logits, qwen3_moe, transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.optim import swa_utils
from vocabulary import UNIT_CODES, assert_all, assert_equal, each_format

from torch_fp4 import quantize_model
from torch_fp4.nn import Linear

REFUSAL = "packed FP4 layer are uint8 bytes, not numbers"


def random_layer(format="nvfp4"):
    return Linear.from_float(nn.Linear(64, 8), format)


MISUSES = {
    "add_a_delta": lambda layer: layer.weight.data.add_(torch.ones(8, 64)),
    "add_a_cast_delta": lambda layer: layer.weight.data.clone() + torch.ones(8, 64).byte(),
    "scale_rows": lambda layer: torch.mul(layer.weight.data, torch.rand(8, 1)),
    "scale_in_float": lambda layer: layer.weight.float() * torch.rand(8, 1),
    "scale_and_cast_back": lambda layer: (layer.weight.float() * 0.5).to(torch.uint8),
    "rotate_in_uint8": lambda layer: torch.eye(8).byte() @ layer.weight,
    "multiply": lambda layer: F.linear(torch.ones(32), layer.weight.float()),
    "low_rank": lambda layer: torch.linalg.svd(layer.weight.float()).Vh[:8].to(torch.uint8),
    "norm": lambda layer: torch.linalg.norm(layer.weight),
    "copy_floats": lambda layer: layer.weight.copy_(torch.rand(8, 32)),
    "copy_negatives": lambda layer: layer.weight.copy_(-torch.ones(8, 32)),
    "copy_typed_scales": lambda layer: layer.weight_scale.copy_(
        torch.ones(8, 4).to(torch.float8_e4m3fn)
    ),
    "assign_rows": lambda layer: layer.weight.__setitem__(0, torch.rand(32)),
    "assign_data": lambda layer: setattr(layer.weight, "data", torch.rand(8, 64)),
    "tie": lambda layer: setattr(layer, "weight", nn.Embedding(8, 64).weight),
    "out": lambda layer: torch.add(torch.rand(8, 32), 1, out=layer.weight),
    "fill_a_scale": lambda layer: layer.weight_scale.data.fill_(0.5),
    "normal": lambda layer: layer.weight.data.normal_(),
    "xavier": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "kaiming": lambda layer: nn.Linear.reset_parameters(layer),
    "constant": lambda layer: nn.init.constant_(layer.weight, 1),
    "ones": lambda layer: nn.init.ones_(layer.weight),
    "eye": lambda layer: nn.init.eye_(layer.weight),
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_a_misuse_is_refused_and_changes_nothing(misuse):
    layer = random_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=REFUSAL):
        misuse(layer)
    assert_equal(layer.state_dict(), before)


def loaded_by_assignment(layer):
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    return empty


def replaced(layer):
    layer.weight = nn.Parameter(layer.weight, requires_grad=False)
    return layer


def offloaded_and_back(layer):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.hooks.remove_hook_from_module(accelerate.cpu_offload(layer, "cpu"))


@pytest.mark.parametrize(
    "journey",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.bfloat16().float(),
        lambda layer: layer.to("meta").to_empty(device="cpu"),
        loaded_by_assignment,
        replaced,
        offloaded_and_back,
    ],
    ids=["deepcopy", "pickle", "cast", "meta", "assign", "replaced", "offloaded"],
)
def test_the_guard_survives(journey):
    for layer in map(journey, (random_layer(), random_experts("nvfp4", "cpu").down)):
        for held in (layer.weight, layer.weight_scale):
            assert isinstance(held, nn.Parameter)
            assert (held.dtype, held.requires_grad) == (torch.uint8, False)
            with pytest.raises(RuntimeError, match=REFUSAL):
                held.detach().copy_(torch.full(held.shape, 0.5))


def test_programs_that_mean_bytes():
    layer = Linear(64, 8, bias=False, format="mxfp4")
    layer.weight.random_(256).fill_(UNIT_CODES)
    layer.weight[0] = 0x44
    layer.weight.data[1].zero_()
    layer.weight_scale.copy_(torch.tensor(1.0) + 127)
    expected = torch.tensor([256.0, 0, 128, 128, 128, 128, 128, 128])
    assert_equal(layer(torch.ones(64)), expected)
    assert_equal(torch.ops.fp4.gemm(torch.ones(64), layer.weight, layer.weight_scale), expected)

    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([layer.weight & 15, layer.weight >> 4], -1).view(8, 2, 32)
    values = table[codes.long()] * 2 ** (layer.weight_scale.float() - 127).unsqueeze(-1)
    assert_equal(values.sum((1, 2)), expected)
    assert_all(layer.weight[2:], UNIT_CODES)
    assert (layer.weight.view(torch.uint8) * torch.ones(8, 1))[0, 0] == 0x44
    assert layer.weight.numpy()[0, 0] == 0x44


def test_a_layer_made_in_inference_mode():
    with torch.inference_mode():
        layer, x = random_layer(), torch.randn(2, 64)
        expected = layer(x)
    twin = random_layer()
    twin.load_state_dict(layer.state_dict())
    with torch.no_grad():
        for each in (layer, twin, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert_equal(each(x), expected)


def test_files_hold_torchs_own_types():
    layer, file = random_layer(), io.BytesIO()
    assert {type(each) for each in layer.state_dict().values()} == {torch.Tensor}
    torch.save([layer.weight, layer.weight.data[:2]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [type(each) for each in loaded] == [nn.Parameter, torch.Tensor]
    assert_equal(loaded[0], layer.weight)


def test_a_call_runs_no_check(monkeypatch):
    layer, x = random_layer(), torch.randn(2, 64)
    expected = layer(x)
    monkeypatch.setattr(type(layer.weight_scale), "__torch_function__", None)
    assert_equal(layer(x), expected)


def test_another_tensor_type_passes_through_a_layer():
    class Tagged(torch.Tensor):
        pass

    assert type(random_layer()(torch.randn(2, 64).as_subclass(Tagged))) is Tagged


def frozen_by_inductor(layer, x):
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(layer, fullgraph=True)
        compiled(x)
    return compiled


def exported_and_loaded(layer, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "trace",
    [
        frozen_by_inductor,
        exported_and_loaded,
        lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
        lambda layer, x: torch.fx.symbolic_trace(layer),
        lambda layer, x: make_fx(layer)(x),
        torch.enable_grad()(torch.jit.trace),
    ],
    ids=["freezing", "export", "strict_export", "fx", "make_fx", "jit"],
)
@torch.no_grad()
def test_tracers(trace, device):
    torch.compiler.reset()
    layer, (x, other) = random_layer().to(device), torch.randn(2, 3, 64, device=device)
    assert_equal(trace(layer, x)(other), layer(other))


AVERAGES = {
    "swa": {},
    "swa_as_on_a_gpu": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    "ema_0.9": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
    "ema_0.9999": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
    "ema_of_each": {"avg_fn": swa_utils.get_ema_avg_fn(0.9), "use_buffers": True},
}
each_average = pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)


@each_format
@each_average
def test_the_average_of_one_model_is_that_model(format, options, device):
    model = quantize_model(qwen3_moe().to(device), format)
    average = swa_utils.AveragedModel(model, **options)
    for _ in range(4):
        average.update_parameters(model)
    torch.testing.assert_close(average.module.state_dict(), model.state_dict())
    torch.testing.assert_close(logits(average.module), logits(model), rtol=1e-3, atol=1e-3)


@each_average
def test_an_average_of_different_codes_is_refused(options):
    first = random_layer()
    average = swa_utils.AveragedModel(first, **options)
    average.update_parameters(first)
    with pytest.raises(RuntimeError, match=REFUSAL):
        average.update_parameters(random_layer())
    assert_equal(average.module.weight, first.weight)


@pytest.mark.parametrize("make", [llama, qwen3_moe])
def test_post_init_leaves_packed_layers_alone(make):
    class RewardModel(transformers.PreTrainedModel):
        def __init__(self, backbone):
            super().__init__(transformers.LlamaConfig())
            self.backbone, self.score = backbone, nn.Linear(64, 1)
            self.post_init()

    model = quantize_model(make(attention_bias=True), "nvfp4")
    before = copy.deepcopy(model.state_dict())
    model.post_init()
    RewardModel(model)
    assert_equal(model.state_dict(), before)
