"""`python -m torch_fp4 quantize` and `generate`, and the script that measures quality."""

import codecs
import re
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import (
    WORDS,
    assert_same_logits,
    edit_json,
    files_in,
    gpt_oss,
    llama,
    llava,
    packed_names,
    qwen3_moe,
    save_tokenizer,
    transformers,
)

from benchmarks import model_quality
from torch_fp4 import from_pretrained, quantize_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    save_tokenizer(folder)
    torch.manual_seed(0)
    llama(eos_token_id=None).save_pretrained(folder)
    return folder


@pytest.fixture
def cli(source, cli, tmp_path):
    """Commands run beside a float model called `float`."""
    shutil.copytree(source, tmp_path / "float")
    return cli


def continuation(model, prompt, count):
    tokens = torch.tensor([[WORDS.index(word) for word in prompt.split()]], device=model.device)
    return [WORDS[token] for token in model.generate(tokens, max_new_tokens=count)[0, -count:]]


def test_quantize(cli):
    before = files_in(Path("float"))
    status, out, err = cli("quantize float out --format mxfp4 --rule floor --skip o_proj")
    assert status == 0
    assert "12 layers in mxfp4, by the floor rule" in out
    assert "0.3 MB before, 0.1 MB after" in out
    assert "Loading weights: 100%" in err
    assert files_in(Path("float")) == before
    assert Path("out/tokenizer.json").read_bytes() == before["tokenizer.json"]
    original = transformers.AutoModelForCausalLM.from_pretrained("float")
    expected = quantize_model(original, "mxfp4", rule="floor", skip="o_proj")
    assert_same_logits(from_pretrained("out"), expected)


@pytest.mark.parametrize("make", [qwen3_moe, gpt_oss])
def test_experts(make, cli):
    original = make(eos_token_id=None)
    original.save_pretrained("float")
    status, out, _ = cli("quantize float out --format mxfp4 --skip self_attn")
    assert (status, "2 layers in mxfp4" in out) == (0, True)
    status, out, err = cli("generate out w5 --raw --max-new-tokens 3 --device cpu")
    assert (status, "on cpu, mxfp4" in err) == (0, True)
    expected = quantize_model(original, "mxfp4", skip="self_attn")
    assert out.split() == continuation(expected, "w5", 3)


def test_overwriting_leaves_nothing_of_the_earlier_tokenizer(cli):
    assert cli("quantize float out")[0] == 0
    Path("out/notes.txt").write_text("mine")
    Path("out/additional_chat_templates").mkdir()
    Path("out/additional_chat_templates/tools.jinja").write_text("old")
    Path("float/chat_template.jinja").unlink()
    edit_json(Path("float/tokenizer_config.json"), lambda each: each.update(chat_template="new"))
    assert cli("quantize float out --overwrite")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == "new"
    assert Path("out/notes.txt").read_text() == "mine"


def test_quantize_on_a_device(cli, device):
    assert cli(f"quantize float out --device {device}")[0] == 0
    original = transformers.AutoModelForCausalLM.from_pretrained("float")
    assert_same_logits(from_pretrained("out"), quantize_model(original, "nvfp4"))


def test_a_vision_tower_is_quantised_on_request(cli):
    llava().save_pretrained("float")
    _, _, err = cli("quantize float text")
    assert "model.vision_tower, model.multi_modal_projector stay in float without --vision" in err
    assert cli("quantize float all --vision")[0] == 0
    text, all = (
        {name.split(".")[1] for name in packed_names(from_pretrained(each))}
        for each in ("text", "all")
    )
    assert text == {"language_model"}
    assert all == {"language_model", "vision_tower", "multi_modal_projector"}


def test_generate(cli, device):
    for path in Path("float").glob("*.j*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("quantize float out")[0] == 0
    model = from_pretrained("out", device=device)
    assert len(packed_names(model)) == 14

    status, out, err = cli(f"generate out --max-new-tokens 6 --device {device}", "w5 é")
    assert (status, out.split()) == (0, continuation(model, "start w5 é w9", 6))
    assert re.search(r", nvfp4\n4 tokens in and 6 out.* \d+\.\d tokens/s\n$", err)
    _, out, _ = cli(f"generate out w5 --raw --max-new-tokens 6 --device {device}")
    assert out.split() == continuation(model, "w5", 6)


def test_generate_with_a_float_model_up_to_its_context(cli):
    status, out, err = cli("generate float --raw", "w5 " * 63)
    assert (status, len(out.split())) == (0, 1)
    assert "not quantised\n63 tokens in and 1 out" in err


def test_the_prompt_is_not_a_template(cli):
    _, _, err = cli("generate float --max-new-tokens 1", "{{ 'w5' }}")
    assert "5 tokens in" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quantize", "./absent", "out"], "there is no folder './absent'"),
        (["quantize", "float", "float/.", "--overwrite"], "must not be the model's own folder"),
        (["quantize", "float", "."], "is not empty"),
        (["quantize", "float", "float/config.json"], "is a file"),
        (["quantize", "float", "out", "--rule", "even"], "--rule must be 'max' or 'search'"),
        (["quantize", "float", "out", "--skip", "nothing"], "'nothing' matches none"),
        (["quantize", "float", "out", "--skip", "layers"], "no layer that can be quantised"),
        (["generate", "float", ""], "PROMPT must not be empty"),
        (["generate", "float", "caf\udce9"], "PROMPT must be UTF-8, but character 4 is not"),
        (["generate", "float", "w5 " * 62], "has 64 tokens, and the model's context holds 64"),
        (["generate", "float", "w5", "--max-new-tokens", "0"], "positive whole number"),
    ],
)
def test_refusals_change_nothing(cli, tmp_path, arguments, words):
    before = files_in(tmp_path)
    status, _, err = cli("", *arguments)
    assert status == 2
    assert words in err.splitlines()[-1]
    assert files_in(tmp_path) == before


def test_a_model_with_no_tokenizer_and_a_second_quantisation(cli):
    for path in [*Path("float").glob("tok*"), *Path("float").glob("chat*")]:
        path.unlink()
    status, _, err = cli("quantize float out")
    assert (status, "float has no tokenizer to copy" in err) == (0, True)
    assert "out has no tokenizer files" in cli("generate out w5")[2]
    assert "out is already quantised" in cli("quantize out again")[2]


def test_a_broken_tokenizer_is_named(cli):
    Path("float/tokenizer_config.json").write_text("{,}")
    assert "tokenizer_config.json is not valid JSON" in cli("quantize float out")[2]
    assert not Path("out").exists()


def test_quality_measure(source, capsys):
    model_quality.main(["--model", str(source), "--tokens", "8"])
    divergences = dict(re.findall(r"(\w.*?) +KL (\S+)", capsys.readouterr().out))
    assert (
        0 < float(divergences["nvfp4 search"]) < float(divergences["mxfp4 search quantize_x=True"])
    )


def test_quality_measure_of_fp8(source, capsys):
    model_quality.main(["--model", str(source), "--tokens", "8", "--precision", "fp8"])
    ratios = [float(each) for each in re.findall(r"(\S+) on both", capsys.readouterr().out)]
    assert len(ratios) == 2
    assert all(0.5 < ratio < 2 and ratio != 1 for ratio in ratios)
