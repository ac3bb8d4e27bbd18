"""The benchmark of whole models, in miniature."""

import json

import pytest
import torch
from tiny_models import transformers

from benchmarks import model_speed, models
from torch_fp4 import nn

BRIEF = ["--tiny", "--prompts", "2x5", "--new-tokens", "3", "--calls", "1"]


@pytest.mark.parametrize(
    ("name", "billions"),
    list(zip(models.SHAPES, [8.03, 1.24, 8.19, 11.77, 20.91, 30.53], strict=True)),
)
def test_shapes_have_the_published_number_of_parameters(name, billions, capsys):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**models.SHAPES[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert round(model.num_parameters() / 1e9, 2) == billions
    model_speed.main([*BRIEF, "--model", name, "--variants", "mxfp4-prepared"])
    assert "tokens/s" in capsys.readouterr().out


def test_a_prefill_is_timed_under_each_precision(tmp_path, monkeypatch):
    seen, time_call, path = [], model_speed.time_call, tmp_path / "run.json"

    def noting_precisions(model, *arguments):
        layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Experts)]
        seen.append({layer.precision for layer in layers})
        return time_call(model, *arguments)

    monkeypatch.setattr(model_speed, "time_call", noting_precisions)
    options = "--model qwen3-30b-a3b --new-tokens 1 --precision exact fp8"
    variants = ["--variants", "nvfp4-prepared", "bf16-plain"]
    model_speed.main([*BRIEF, *options.split(), *variants, "--json", str(path)])
    assert seen[::2] == [{"exact"}, {"fp8"}, set()]
    results = json.loads(path.read_text())["results"]
    assert [result["precision"] for result in results] == ["exact", "fp8", "exact"]
    assert all(each["first_token_ms"] and each["tokens_per_second"] is None for each in results)


def test_an_adapter_is_timed_with_the_model(monkeypatch):
    pytest.importorskip("peft")
    seen, time_call = set(), model_speed.time_call

    def noting_adapters(model, *arguments):
        seen.add(sum(name.endswith("lora_A") for name, _ in model.named_modules()))
        return time_call(model, *arguments)

    monkeypatch.setattr(model_speed, "time_call", noting_adapters)
    model_speed.main([*BRIEF, "--lora", "--variants", "nvfp4-prepared"])
    assert seen == {2 * 7}


def test_a_variant_may_fail_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(model_speed.torch_fp4, "prepare_for_generation", None)
    variants, path = ["bf16-compiled", "nvfp4-plain"], tmp_path / "run.json"
    with pytest.raises(SystemExit, match=r"failed: nvfp4-prepared$"):
        model_speed.main([*BRIEF, "--json", str(path), "--variants", "nvfp4-prepared", *variants])
    results = json.loads(path.read_text())["results"]
    assert [result["variant"] for result in results] == variants
    assert results[1]["weights_gb"] < results[0]["weights_gb"] / 2
