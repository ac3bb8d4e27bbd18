"""`python -m torch_fp4 quantize --calibrate` and `compare`, and the text files that they read."""

import codecs
import copy
import json
import random
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from exporters import export, fp8
from tiny_models import (
    WORDS,
    assert_same_logits,
    edit_tensors,
    files_in,
    llama,
    llava,
    qwen3_moe,
    save_tokenizer,
    transformers,
)

from benchmarks import model_quality
from torch_fp4 import from_pretrained, nn, quantize_model, save_pretrained
from torch_fp4._models import comparison
from torch_fp4.integrations._transformers import corpus, saving
from torch_fp4.integrations._transformers.corpus import Corpus

LINES = [" ".join(random.Random(n).choices(WORDS[3:], k=32)) for n in range(70)]
TEXT = "\n".join(LINES)
RECORDS = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tokenizer(folder / "float")
    torch.manual_seed(0)
    model = llama(num_hidden_layers=1)
    model.save_pretrained(folder / "float")
    save_pretrained(quantize_model(model, "nvfp4"), folder / "packed")
    return folder


@pytest.fixture
def cli(source, cli, tmp_path):
    """Commands run beside the models `float` and `packed`, and `text.txt`."""
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    Path("text.txt").write_text(TEXT, "utf-8")
    return cli


def load_float():
    return transformers.AutoModelForCausalLM.from_pretrained("float")


def test_calibrating_on_sampled_text(cli, device):
    status, out, err = cli(f"quantize float out --calibrate --seed 3 --device {device}")
    assert (status, "7 layers in nvfp4, calibrated" in out) == (0, True)
    assert "Sampling: 100%" in err
    expected = quantize_model(load_float(), "nvfp4", calibration="auto", seed=3, device=device)
    assert_same_logits(from_pretrained("out"), expected)


def test_calibrating_on_a_file_for_w4a4(cli, caplog):
    status, _, err = cli("quantize float out --calibrate text.txt --quantize-x --device cpu")
    assert (status, "Calibrating on 2048 tokens" in err) == (0, True)
    assert "named in skip" not in caplog.text
    layer = from_pretrained("out", quantize_x=True).model.layers[0].mlp.down_proj
    assert layer.input_global_scale > 0
    runs = (
        cli(f"compare float out --text text.txt --tokens 256 {x}") for x in ("", "--quantize-x")
    )
    weight_only, w4a4 = (float(re.search(r"divergence +(\S+)", out)[1]) for _, out, _ in runs)
    assert 0 < weight_only < w4a4


def test_an_fp8_source_is_expanded_first(cli):
    twin = export(llama(num_hidden_layers=1), Path("fp8"), fp8, "row")
    assert cli("quantize fp8 out --calibrate --device cpu")[0] == 0
    assert_same_logits(from_pretrained("out"), quantize_model(twin, "nvfp4", calibration="auto"))


@pytest.mark.parametrize("out", ["new", "packed --overwrite"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(cli, number, out, tmp_path, monkeypatch, request):
    def write_and_signal(*arguments):
        write(*arguments)
        assert callable(signal.getsignal(number)), "the signal would end the tests"
        signal.raise_signal(number)

    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    earlier, write = signal.signal(number, usual), saving.write_model
    request.addfinalizer(lambda: signal.signal(number, earlier))
    monkeypatch.setattr(saving, "write_model", write_and_signal)
    paths, files = set(tmp_path.rglob("*")), files_in(tmp_path / "packed")
    assert cli(f"quantize float {out} --format mxfp4 --device cpu")[0] == 128 + number
    assert (set(tmp_path.rglob("*")), files_in(tmp_path / "packed")) == (paths, files)
    assert signal.getsignal(number) == usual


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    settings = {"length": 64, "least": 16, "most": 4096} | options
    tokenizer = settings.pop("tokenizer", None) or save_tokenizer(tmp_path)
    sequences = Corpus.read(str(tmp_path / name)).sequences(tokenizer, **settings)
    return [WORDS[token] for token in torch.cat(sequences)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("a.txt", codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode()),
        ("a.txt", TEXT.replace("\n", "\r").encode("utf-16")),
        ("a.txt", TEXT.replace("é", "e\u0301").encode()),
        ("a.jsonl", RECORDS.encode()),
        ("A.JSONL", ("\n" + RECORDS.replace("\n", "\r\n\r\n")).encode("utf-16")),
        ("a.json", json.dumps([{"text": line} for line in LINES], indent=2).encode()),
        ("records.txt", RECORDS.encode()),
        ("records.txt", ("\n" + RECORDS).encode()),
        ("stdin", json.dumps([{"text": line} for line in LINES], indent=2).encode()),
        ("a.json", json.dumps({"text": TEXT}, indent=2).encode()),
        ("a.jsonl", "\n".join(json.dumps({"text": each}, indent=2) for each in LINES).encode()),
        ("a.jsonl", b"".join(each.encode("utf-8-sig") for each in RECORDS.splitlines(True))),
        ("a.jsonl", "\n".join(map(json.dumps, LINES)).encode()),
        ("stdin", "\n".join(map(json.dumps, LINES)).encode()),
        ("a.jsonl", json.dumps({"prompt": TEXT[:101], "completion": TEXT[101:]}).encode()),
    ],
    ids=range(16),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXT.split()


def test_spaces_that_editors_change_do_not_reach_the_tokenizer(tmp_path):
    (tmp_path / "a.txt").write_text("one\N{NO-BREAK SPACE}two \t\r\n  three\r\n", "utf-8")
    (document,) = Corpus.read(str(tmp_path / "a.txt")).documents
    assert list(corpus._passages(document)) == [("one two\n  three", True)]


@pytest.mark.parametrize(
    "text", ["[1] A footnote", "[1, 2]", '{\n"key": 1\n}\nis a setting', '"Hi," she said.']
)
def test_text_that_only_begins_like_json_is_plain(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert Corpus.read(str(tmp_path / "a.txt")).documents == [text]


def test_a_chat_is_normalised_too(tmp_path):
    content = json.dumps({"messages": [{"role": "user", "content": "e\u0301"}]}).encode()
    assert read(tmp_path, "a.jsonl", content, least=1) == ["start", "é", "w9"]


def test_chats_and_special_tokens(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.add_bos_token = "start", "end", True
    records = [{"messages": [{"role": "user", "content": "w4 w5"}]}, {"text": "w6 w7"}]
    content = "\n".join(map(json.dumps, records)).encode()
    words = read(tmp_path, "a.jsonl", content, tokenizer=tokenizer, length=4, least=1)
    assert words == ["start", "w4", "w5", "w9", "start", "w6", "w7", "end"]


def test_a_seed_picks_from_the_whole_of_a_long_file(tmp_path):
    content = " ".join(word for word in WORDS[10:] for _ in range(2048)).encode()
    picks = [set(read(tmp_path, "a.txt", content, seed=seed)) for seed in (0, 0, 1, None)]
    assert picks[0] == picks[1] != picks[2]
    assert picks[3] == {"w10", "w11"}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", "a.txt has 0 tokens, and at least 2048 are needed"),
        ("a.jsonl", b"\n", "a.jsonl has 0 tokens, and at least 2048 are needed"),
        ("a.txt", b"w4 w5 w6", "a.txt has 3 tokens, and at least 2048 are needed"),
        ("a.txt", "w4\né".encode("cp1252"), "line 2 of a.txt is not UTF-8"),
        ("a.txt", b"w4 " * 4000, "a.txt is over the limit of 10000 bytes"),
        ("a.jsonl", b'{"text": "w4"}\n{"text": ', "line 2 of a.jsonl is not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 of a.jsonl is not valid JSON"),
        ("a.jsonl", b'{"body": "w4"}', 'line 1 of a.jsonl must be a string, or an object with "'),
        ("a.jsonl", b'{"messages": ["w4"]}', "line 1 of a.jsonl must be a string, or an object"),
        ("a.json", b'\n["w4",\n5]', "record 2 of the array on line 2 of a.json must be a string"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_before_the_weights_are_read(cli, name, content, words, monkeypatch):
    monkeypatch.setattr(corpus, "_MAX_BYTES", 10000)
    Path(name).write_bytes(content)
    status, _, err = cli(f"quantize float out --calibrate {name}")
    assert (status, words in err, "Loading" in err, Path("out").exists()) == (2, True, False, False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("quantize float out --calibrate absent.txt", "No such file or directory: 'absent.txt'"),
        ("quantize float out --calibrate --rule max", "--rule must be search with --calibrate"),
        ("quantize float out --quantize-x", "--quantize-x needs --calibrate for nvfp4"),
        ("quantize float out --calibrate --skip layers", "no layer that can be quantised"),
        ("compare packed float", "FLOAT must not be an FP4 checkpoint, but packed is"),
        ("compare float float", "QUANTISED must be an FP4 checkpoint, but float is not"),
        ("compare float packed --tokens 0", "positive whole number"),
        ("compare float packed --tokens 1000000000000", "up to 16777216"),
    ],
)
def test_refusals_change_nothing(cli, tmp_path, line, words):
    before = files_in(tmp_path)
    status, _, err = cli(line)
    assert (status, words in err.splitlines()[-1]) == (2, True)
    assert files_in(tmp_path) == before


def test_another_model_is_not_compared(cli):
    llama().save_pretrained("other")
    assert "whose num_hidden_layers is 2, but has 1" in cli("compare other packed")[2]
    llama(num_hidden_layers=1, num_key_value_heads=4).save_pretrained("other")
    assert "k_proj has the sizes [64, 64], but has [32, 64]" in cli("compare other packed")[2]


def test_experts_are_ranked_and_must_match_too(cli):
    qwen3_moe(num_experts=8).save_pretrained("other")
    (model := qwen3_moe()).save_pretrained("moe")
    save_pretrained(quantize_model(model, "nvfp4", skip="self_attn"), "out")
    assert "--skip model.layers.1.mlp.experts" in cli("compare moe out --tokens 64 --layers")[1]
    assert "experts has the sizes [8, 64, 32], but has [4, 64, 32]" in cli("compare other out")[2]


def test_a_language_model_alone_is_compared_but_not_ranked(cli):
    llava().save_pretrained("whole")
    save_pretrained(quantize_model(llama(), "nvfp4"), "out")
    assert cli("compare whole out --tokens 64")[0] == 0
    assert "FLOAT has no model.layers.0.self_attn.q_proj" in cli("compare whole out --layers")[2]


def test_tokens_that_the_model_lacks_are_refused(cli):
    (model := llama(num_hidden_layers=1, vocab_size=48)).save_pretrained("float")
    save_pretrained(quantize_model(model, "nvfp4"), "out")
    status, _, err = cli("compare float out --text text.txt")
    assert (status, "text.txt, once tokenised, must hold token ids from 0 to 47" in err) == (
        2,
        True,
    )


@pytest.mark.parametrize(("folder", "name"), [("float", "float"), ("packed", "quantised")])
def test_a_model_that_predicts_nan_is_named(cli, folder, name):
    edit_tensors(Path(folder), lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    status, out, err = cli("compare float packed --tokens 64 --layers")
    assert (status, out, f"the {name} model's logits have NaN" in err) == (2, "", True)


def test_the_divergence_is_never_negative():
    assert f"{comparison.Comparison(tokens=1, divergence=-1e-9).kl:.4f}" == "0.0000"


@torch.no_grad()
def test_compare_against_float64(cli, device):
    status, out, _ = cli(f"compare float packed --text text.txt --tokens 128 --device {device}")
    ids = torch.tensor([WORDS.index(word) for word in TEXT.split()[:128]]).view(2, 64)
    models = load_float(), from_pretrained("packed")
    p, q = (each(ids).logits[:, :-1].double().softmax(-1) for each in models)
    expected = [
        126,
        (p * (p / q).log()).sum(2).mean(),
        100 * (p.argmax(2) == q.argmax(2)).sum() / 126,
    ]
    expected += [each.gather(2, ids[:, 1:, None]).log().mean().neg().exp() for each in (p, q)]
    printed = [float(each) for each in re.findall(r"(?<!\S)[\d.]+", out)]
    assert (status, printed) == (0, pytest.approx(list(map(float, expected)), rel=2e-3))


def test_the_costliest_layers_come_as_options_for_quantize(cli, device):
    model = from_pretrained("packed")
    model.model.layers[0].mlp.up_proj.weight_global_scale *= 2
    save_pretrained(model, "damaged")
    status, out, _ = cli(f"compare float damaged --tokens 256 --layers 2 --device {device}")
    assert (status, "252 predictions, on text sampled from float" in out) == (0, True)
    worst, _ = re.findall(r"--skip.*", out)
    assert worst == "--skip model.layers.0.mlp.gate_proj --skip model.layers.0.mlp.up_proj"
    assert "5 layers in nvfp4" in cli(f"quantize float out {worst}")[1]


@pytest.mark.parametrize(("make", "kind"), [(llama, "down_proj"), (qwen3_moe, "experts")])
def test_a_cost_is_the_divergence_of_that_layer_alone(make, kind):
    model, name = make(), f"model.layers.1.mlp.{kind}"
    text, original = torch.randint(80, (16, 64)), model.get_submodule(name)
    packed = (nn.Linear if make is llama else nn.Experts).from_float(original, "nvfp4")
    twin = copy.deepcopy(model)
    twin.set_submodule(name, packed)
    estimate = comparison.costs(model, {name: packed}, text, 0)[name]
    assert estimate == pytest.approx(comparison.compare(model, twin, text).kl, rel=0.2)


def test_the_quality_benchmark(source, capsys):
    model_quality.main(["--model", str(source / "float"), "--tokens", "8", "--calibrated", "mxfp4"])
    rows = re.findall(r"(\w.*?) +KL .* on prose;  KL .* on code", capsys.readouterr().out)
    assert rows == ["mxfp4 even", "mxfp4 search", "mxfp4 calibrated"]
