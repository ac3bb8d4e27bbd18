"""LoRA on packed models."""

import copy
import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import (
    TOKENS,
    assert_same_logits,
    gpt_oss,
    llama,
    packed_names,
    qwen3_moe,
    rounded_copy,
)
from vocabulary import each_format

from benchmarks import lora_step
from torch_fp4 import from_pretrained, quantize_model, save_pretrained

peft = pytest.importorskip("peft")


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | options))


def loss_of(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, labels=tokens, use_cache=False).loss


def gradients(model):
    loss_of(model).backward()
    return {
        name: each.grad.double().cpu()
        for name, each in model.named_parameters()
        if each.requires_grad
    }


@each_format
@pytest.mark.parametrize("checkpointing", [False, True])
def test_adapters_get_the_gradients_of_a_float_model(device, format, checkpointing):
    packed = quantize_model(llama(), format)
    torch.manual_seed(0)
    exact = rounded_copy(llama(), packed_names(packed), format)
    if checkpointing:
        packed.gradient_checkpointing_enable()
    packed, exact = (adapted(each, init_lora_weights=False).train() for each in (packed, exact))
    actual, expected = gradients(packed.to(device)), gradients(exact.double())
    assert len(actual) == 28
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("make", "format"), [(qwen3_moe, "nvfp4"), (gpt_oss, "mxfp4")])
def test_adapters_on_attention_train_through_the_experts(device, make, format, tmp_path):
    original = make()
    save_pretrained(quantize_model(copy.deepcopy(original), format), tmp_path / "base")
    packed = from_pretrained(tmp_path / "base")
    exact = rounded_copy(original, packed_names(packed), format)
    exact.set_experts_implementation("eager")  # the others have no float64
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    packed, exact = (adapted(each, **options).train() for each in (packed, exact))
    actual, expected = gradients(packed.to(device)), gradients(exact.double())
    assert len(actual) == 8
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 2e-3 * gradient.norm()

    optimizer, before = torch.optim.AdamW(packed.parameters(), lr=1e-2), loss_of(packed).item()
    for _ in range(8):
        optimizer.step()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(packed)
        loss.backward()
    assert loss_of(packed).item() < 0.8 * before
    packed.save_pretrained(tmp_path / "adapter")
    base = from_pretrained(tmp_path / "base", device=device)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), packed)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_adapter_trains_saves_and_loads(device, tmp_path, autocast):
    save_pretrained(quantize_model(llama(), "nvfp4"), tmp_path / "base")
    model = adapted(from_pretrained(tmp_path / "base", device=device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    before = loss_of(model).item()
    for _ in range(8):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss_of(model).item() < before / 2

    model.save_pretrained(tmp_path / "adapter")
    base = from_pretrained(tmp_path / "base", device=device)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), model)


def test_benchmark(tmp_path):
    lora_step.main(["--tiny", "--json", str(tmp_path / "run.json")])
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [result["variant"] for result in results] == ["bf16", "nvfp4", "mxfp4"]
    assert all(result["last_loss"] < result["first_loss"] for result in results)


@pytest.mark.skipif(
    os.environ.get("TORCH_FP4_DOWNLOADS") != "1",
    reason="it downloads a model, which TORCH_FP4_DOWNLOADS=1 allows",
)
def test_example(tmp_path, monkeypatch, capsys):
    example = str(Path(__file__).parents[2] / "examples" / "finetune_lora.py")
    monkeypatch.setattr(sys, "argv", [example, "--output", str(tmp_path)])
    runpy.run_path(example, run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(each) for each in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4
    assert "a heron named Odile" in printed
