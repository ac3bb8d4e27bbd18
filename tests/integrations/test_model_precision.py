"""`precision` by every way of loading, adapting and running a transformers model."""

import io

import pytest
import torch
from exporters import awq, export
from precisions import precisions_of, products_of
from tiny_adapters import EXPERTS, SEVEN, peft, trained
from tiny_models import TOKENS, files_in, llama, llama4, logits, qwen3_moe, save_tokenizer

from torch_fp4 import (
    from_pretrained,
    merge_adapter,
    prepare_for_generation,
    quantize_model,
    save_pretrained,
)
from torch_fp4.integrations._transformers.generation import coverage

FP8 = {("gemm", "fp8"), ("experts", "fp8")}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("precision")
    torch.manual_seed(0)
    model = qwen3_moe(num_hidden_layers=1)
    model.save_pretrained(root / "float")
    save_pretrained(quantize_model(model, "nvfp4"), root / "packed")
    for name in ("float", "packed"):
        save_tokenizer(root / name)
    return root


def test_from_pretrained_and_saving(folders, tmp_path):
    for precision in ("exact", "fp8"):
        model = from_pretrained(folders / "packed", precision=precision)
        assert products_of(logits, model) == {("gemm", precision), ("experts", precision)}
        save_pretrained(model, tmp_path / precision)
    assert files_in(tmp_path / "fp8") == files_in(tmp_path / "exact")


def test_a_bad_value_is_refused_before_a_file_is_opened(integration, tmp_path):
    message = "precision must be 'exact' or 'fp8', got 'bf16'"
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, precision="bf16")
    with pytest.raises(ValueError, match=message):
        integration.Fp4Config(precision="bf16")


@pytest.mark.parametrize("name", ["float", "packed"])
def test_fp4config(load, integration, folders, name, tmp_path, caplog):
    model = load(folders / name, quantization_config=integration.Fp4Config(precision="fp8"))
    assert products_of(logits, model) == FP8
    assert "quantised already" not in caplog.text
    model.save_pretrained(tmp_path)
    assert '"precision"' not in (tmp_path / "config.json").read_text()


def test_the_option_beside_an_fp4config(integration, folders):
    config = integration.Fp4Config("mxfp4")
    model = from_pretrained(folders / "float", quantization_config=config, precision="fp8")
    assert products_of(logits, model) == FP8


def test_experts_that_run_a_product_at_a_time(tmp_path):
    export(qwen3_moe(num_hidden_layers=1), tmp_path, awq, "nvfp4")
    scaled = from_pretrained(tmp_path, precision="fp8")
    assert products_of(logits, scaled) == {("gemm", "fp8"), ("grouped_gemm", "fp8")}
    every_token = quantize_model(llama4(num_hidden_layers=1), "nvfp4", precision="fp8")
    assert precisions_of(logits, every_token) == {"fp8"}


@pytest.mark.filterwarnings("ignore")
def test_adapters_and_merging(folders):
    config = peft.LoraConfig(**EXPERTS | {"target_modules": SEVEN[:4]})
    model = trained(from_pretrained(folders / "packed", precision="fp8"), config)
    assert products_of(logits, model) == {("gemm", "fp8"), ("grouped_gemm", "fp8")}
    assert products_of(logits, merge_adapter(model)) == FP8


def test_prefill_and_decoding_follow_the_attribute(monkeypatch):
    monkeypatch.setattr(coverage, "DEVICE_TYPES", {"cpu"})
    model = quantize_model(llama(eos_token_id=None), "nvfp4", precision="fp8")
    prepare_for_generation(model)
    ops = "gemm", "swiglu", "norm_gemm", "norm_swiglu", "gemm_add"
    assert products_of(model.generate, TOKENS, max_new_tokens=2) == {(op, "fp8") for op in ops}
    for module in model.modules():
        if hasattr(module, "precision"):
            module.precision = "exact"
    assert precisions_of(model.generate, TOKENS, max_new_tokens=2) == {"exact"}


@pytest.mark.parametrize(
    "line",
    [
        "generate packed w5 --max-new-tokens 2",
        "chat packed --max-new-tokens 2",
        "compare float packed --text text.txt",
    ],
    ids=lambda line: line.split()[0],
)
def test_commands(line, folders, cli, tmp_path, monkeypatch):
    for name in ("float", "packed"):
        (tmp_path / name).symlink_to(folders / name)
    (tmp_path / "text.txt").write_text("w5 w6 " * 16)
    for flag, precision in (("", "exact"), ("--precision fp8", "fp8")):
        monkeypatch.setattr("sys.stdin", io.StringIO("w5\n"))
        assert precisions_of(cli, f"{line} --device cpu {flag}") == {precision}
    status, _, error = cli(f"{line} --precision fp4")
    assert (status, "--precision: invalid choice" in error) == (2, True)
