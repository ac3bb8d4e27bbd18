"""What was stored with format version 1 still opens, and programs written against it still run."""

import json
from pathlib import Path

import interface
import pytest
import torch
from safetensors.torch import load_file
from stored_modules import Attention, Mlp

import torch_fp4

STORED = Path(__file__).with_name("format1")
RELEASED = json.loads((STORED / "interface.json").read_text())
MODELS = {"llama": ("nvfp4", ()), "mixtral": ("nvfp4", ()), "gpt_oss": ("mxfp4", "self_attn")}
BLANK_MODULES = {
    "linear": lambda: torch_fp4.nn.Linear(64, 8, format="nvfp4", quantize_x=True),
    "experts": lambda: torch_fp4.nn.Experts(
        2, 64, 32, True, format="mxfp4", interleaved=True, limit=7.0
    ),
    "fused_mlp": lambda: torch_fp4.fuse_projections(torch_fp4.quantize_model(Mlp(), "nvfp4")),
    "fused_attention": lambda: torch_fp4.fuse_projections(
        torch_fp4.quantize_model(Attention(), "nvfp4")
    ),
}


@torch.no_grad()
def assert_stored_result(name, module):
    calls = load_file(STORED / "calls.safetensors")
    expected = calls.pop(f"{name}.result")
    result = module(*(calls[key] for key in sorted(calls) if key.startswith(f"{name}.")))
    torch.testing.assert_close(getattr(result, "logits", result), expected, rtol=1e-4, atol=1e-4)


def assert_stored_state(name, module):
    """A folder holds a global scale as its reciprocal, which costs one ulp."""
    stored = torch.load(STORED / f"{name}.state.pt")
    torch.testing.assert_close(dict(module.state_dict()), dict(stored), rtol=2**-23, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_saved_folder(name):
    pytest.importorskip("transformers")
    model = torch_fp4.from_pretrained(STORED / name)
    assert_stored_result(name, model)
    assert_stored_state(name, model)


@pytest.mark.parametrize("name", MODELS)
def test_state_dict_of_a_model(name):
    transformers = pytest.importorskip("transformers")
    config, (format, skip) = transformers.AutoConfig.from_pretrained(STORED / name), MODELS[name]
    del config.quantization_config
    blank = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = torch_fp4.quantize_model(blank, format, skip=skip)
    model.load_state_dict(torch.load(STORED / f"{name}.state.pt"))
    assert_stored_result(name, model)


@pytest.mark.parametrize("name", BLANK_MODULES)
def test_state_dict_of_a_module(name):
    module = BLANK_MODULES[name]()
    module.load_state_dict(torch.load(STORED / f"{name}.state.pt"))
    assert_stored_result(name, module)


@pytest.mark.parametrize("name", BLANK_MODULES)
def test_pickled_module(name):
    module = torch.load(STORED / f"{name}.pickle.pt", weights_only=False)
    assert_stored_result(name, module)
    assert_stored_state(name, module)


def test_pickled_weight():
    weight = torch.load(STORED / "quantized.pickle.pt", weights_only=False)
    expected = torch_fp4.quantize(torch.arange(32.0)[None], "nvfp4")
    assert torch.equal(weight.dequantize(), expected.dequantize())


def test_the_quantizer_of_a_pickled_model_still_saves_it(tmp_path):
    pytest.importorskip("transformers")
    model = torch_fp4.from_pretrained(STORED / "llama")
    model.hf_quantizer = torch.load(STORED / "quantizer.pickle.pt", weights_only=False)
    model.save_pretrained(tmp_path)
    assert_stored_result("llama", torch_fp4.from_pretrained(tmp_path))


@pytest.mark.parametrize("name", BLANK_MODULES)
def test_exported_program(name):
    assert_stored_result(name, torch.export.load(STORED / f"{name}.pt2").module())


def takes_every_call(now, then):
    """Released parameters keep their place, kind and default, and new ones are optional."""
    by_place = [each for each in then if each[1] != "KEYWORD_ONLY"]
    added = [each for each in now if each not in then]
    is_optional = (default or kind.startswith("VAR_") for _, kind, default in added)
    return now[: len(by_place)] == by_place and all(e in now for e in then) and all(is_optional)


def test_signatures():
    now = interface.signatures()
    # The one default that has changed. Without it, vLLM gave wrong results from saved models.
    shared = ["share_global_scales", "KEYWORD_ONLY"]
    parameters = now["torch_fp4.quantize_model"]
    parameters[parameters.index([*shared, "True"])] = [*shared, "False"]
    released = RELEASED["signatures"].items()
    assert not [name for name, then in released if not takes_every_call(now.get(name, []), then)]
    assert now.keys() >= RELEASED["signatures"].keys()


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, d=3, **more: None, True),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_changed_signature_is_noticed(changed, is_compatible):
    then = interface.parameters_of(lambda a, b=1, *, c=2: None)
    assert takes_every_call(interface.parameters_of(changed), then) == is_compatible


@pytest.mark.parametrize("text", RELEASED["schemas"], ids=lambda text: text.partition("(")[0])
def test_schema(text):
    then = torch._C.parse_schema(text)
    op = getattr(torch.ops.fp4, then.name.removeprefix("fp4::"))
    assert getattr(op, then.overload_name or "default")._schema.is_backward_compatible_with(then)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command):
    now, released = interface.flags()[command], RELEASED["flags"][command]
    for name, then in released.items():
        assert now[name]["values"] == then["values"], name
        if now[name]["choices"]:
            assert then["choices"], name
            assert set(now[name]["choices"]) >= set(then["choices"]), name
    required = [[name for name in each if each[name]["required"]] for each in (now, released)]
    assert required[0] == required[1]
