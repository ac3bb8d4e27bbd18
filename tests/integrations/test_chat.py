"""`python -m torch_fp4 chat`, and the options that it shares with `generate`."""

import io
import re
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import SIZES, llama, transformers

import torch_fp4

WORDS = [
    "unknown",
    "system",
    "user",
    "assistant",
    *(f"w{n}" for n in range(4, SIZES["vocab_size"])),
]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import tokenizers

    folder, vocabulary = tmp_path_factory.mktemp("chat"), {w: n for n, w in enumerate(WORDS)}
    torch.manual_seed(0)
    torch_fp4.save_pretrained(torch_fp4.quantize_model(llama(eos_token_id=None), "nvfp4"), folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="unknown"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def chat(source, cli, tmp_path, monkeypatch):
    """Types these lines to a model called `model`."""
    shutil.copytree(source, tmp_path / "model")

    def run(typed, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("chat model --max-new-tokens 5", *options)

    return run


def answer(model, prompt, **options):
    tokens = torch.tensor([[WORDS.index(word) for word in prompt.split()]], device=model.device)
    result = model.generate(input_ids=tokens, max_new_tokens=5, **options)
    return " ".join(WORDS[token] for token in result[0, -5:])


def test_turns(chat, device, monkeypatch):
    model = torch_fp4.from_pretrained("model", device=device)
    opening = "system w7 user w5 w6 assistant"
    first = answer(model, opening)
    second = answer(model, f"{opening} {first} user w8 assistant")

    lengths, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda *both: lengths.append(both[1].numel()) or embed(*both)
    )
    status, out, err = chat("w5 w6\r\n\n w8", "--system", "w7", "--device", device)
    assert (status, out.splitlines()) == (0, [first, second])
    assert re.findall(r"(\d+) tokens in and 5 out.* tokens/s\n", err) == ["6", "14"]
    assert [length for length in lengths if length > 1] == [6, 4]  # the rest is in the cache


def test_a_template_that_rewrites_earlier_turns(chat):
    Path("model/chat_template.jinja").write_text("{{ messages[-1].content }} assistant")
    model, typed = torch_fp4.from_pretrained("model"), ["w5", "w6 " * 9]
    _, out, _ = chat("\n".join(typed), "--device", "cpu")
    assert out.splitlines() == [answer(model, f"{line} assistant") for line in typed]


def test_sampling(chat, cli):
    model, prompt = torch_fp4.from_pretrained("model"), "user w5 assistant"
    torch.manual_seed(3)
    sampled = answer(model, prompt, do_sample=True, temperature=2.0, top_k=30, top_p=0.9)
    greedy = answer(model, prompt)
    assert sampled != greedy
    flags = ["--temperature", "2", "--top-k", "30", "--top-p", "0.9", "--seed", "3"]
    assert chat("w5", "--device", "cpu", *flags)[1].strip() == sampled
    generate = "generate model w5 --max-new-tokens 5 --device cpu"
    assert cli(generate, *flags)[1].strip() == sampled

    config = transformers.GenerationConfig(do_sample=True, temperature=2.0, top_k=30, top_p=0.9)
    config.save_pretrained("model")
    assert chat("w5", "--device", "cpu", "--seed", "3")[1].strip() == sampled
    assert chat("w5", "--device", "cpu", "--temperature", "0")[1].strip() == greedy
    assert cli(generate)[1].strip() == greedy


def test_adapter(chat, device):
    peft = pytest.importorskip("peft")
    model, prompt = torch_fp4.from_pretrained("model", device=device), "user w5 assistant"
    plain = answer(model, prompt)
    config = peft.LoraConfig(r=4, lora_alpha=32, init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("adapter")
    _, out, _ = chat("w5", "--adapter", "adapter", "--device", device)
    assert out.strip() == answer(adapted, prompt) != plain

    Path("adapter/adapter_model.safetensors").write_bytes(b"broken")
    status, out, err = chat("w5", "--adapter", "adapter")
    assert (status, out, "the adapter adapter cannot be loaded" in err) == (2, "", True)


@pytest.mark.parametrize(
    ("typed", "options", "words"),
    [
        ("w5", ["--temperature", "nan"], "--temperature: expected 0, or a number"),
        ("w5", ["--top-p", "0"], "--top-p: expected a number above 0 and up to 1"),
        ("w5", ["--top-k", "1.5"], "--top-k: expected a whole number"),
        ("w5", ["--adapter", "./absent"], "the adapter ./absent cannot be loaded"),
        ("caf\udce9", [], "a message must be UTF-8, but character 4 is not"),
        ("w5\n" + "w6 " * 60, [], "conversation has 70 tokens, and the model's context holds 64"),
    ],
)
def test_refusals(chat, typed, options, words):
    status, _, err = chat(typed, *options)
    assert status == 2
    assert words in err.splitlines()[-1]


def test_a_template_that_refuses_or_is_missing(chat):
    template = Path("model/chat_template.jinja")
    template.write_text("{{ raise_exception('no system role') }}")
    assert "template refuses the messages: no system role" in chat("w5", "--system", "w7")[2]
    template.unlink()
    assert "model has no chat template" in chat("w5")[2]
