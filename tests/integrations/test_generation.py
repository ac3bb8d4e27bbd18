"""`prepare_for_generation`, against transformers' own `generate` on a copy of the model.

On the CPU these tests let the model take the fast path, which then runs each step without a graph.
"""

import copy
import pickle
import threading
import warnings

import pytest
import torch
from tiny_families import FAMILIES, config_of, float_model, packed_model, randomized
from tiny_models import TOKENS, assert_same_logits, gpt2, transformers

import torch_fp4
from torch_fp4 import prepare_for_generation
from torch_fp4.integrations._transformers.generation import coverage, decoder, graphs

PADDED = {
    "input_ids": torch.tensor([[3, 14, 15, 9, 26, 5, 35, 8], [0, 0, 0, 0, 0, 7, 21, 4]]),
    "attention_mask": torch.tensor([[1] * 8, [0] * 5 + [1] * 3]),
}


@pytest.fixture(autouse=True)
def _short_segments_on_any_device(monkeypatch):
    monkeypatch.setattr(coverage, "DEVICE_TYPES", {"cpu", "cuda"})
    monkeypatch.setattr(decoder, "SEGMENT_STEPS", 5)


@pytest.fixture
def reasons(caplog):
    """Why calls have fallen back so far."""
    return lambda: [text for text in caplog.messages if "usual generate" in text]


@pytest.fixture
def compare(reasons):
    """Makes one call of each model, and returns both results."""

    def run(usual, prepared=None, inputs=PADDED, falls_back=False, **options):
        prepared = prepared or prepare_for_generation(copy.deepcopy(usual))
        inputs = {name: tensor.to(usual.device) for name, tensor in inputs.items()}
        options = {"max_new_tokens": 12, "output_logits": True, "output_scores": True} | options
        results, next_draws = [], []
        for model in (usual, prepared):
            torch.manual_seed(1)
            results.append(model.generate(**inputs, **options, return_dict_in_generate=True))
            next_draws.append(torch.rand(1, device=usual.device).item())
        assert len(reasons()) == falls_back
        assert_same_results(*results)
        assert next_draws[0] == next_draws[1]
        return results

    return run


def assert_same_results(expected, actual):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert (type(actual), actual.keys()) == (type(expected), expected.keys())
    for name in {"logits", "scores"} & expected.keys():
        torch.testing.assert_close(actual[name], expected[name], rtol=2e-3, atol=2e-3)


def cache_of(result):
    """As an argument of `generate`, whose name for it has changed."""
    return {name: value for name, value in result.items() if name in ("cache", "past_key_values")}


class Listener:
    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens)

    def end(self):
        self.heard.append(torch.tensor(-1))


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_usual_ones(family, device, compare):
    expected, _ = compare(packed_model(family).to(device))
    assert len(expected.sequences[:, 8:].unique()) > 4


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma4_text", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_close_to_float32_as_usual(family, dtype, device, reasons):
    routing = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}  # rounding would change it
    model = packed_model(family, initializer_range=0.1, **routing).to(device, dtype)
    inputs = {name: tensor.to(device) for name, tensor in PADDED.items()}

    def logits(model):
        result = model.generate(
            **inputs,
            max_new_tokens=12,
            prefix_allowed_tokens_fn=lambda row, tokens: [3 * len(tokens) + row],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(result.logits)

    exact, usual = logits(copy.deepcopy(model).float()), logits(model)
    assert (logits(prepare_for_generation(model)) - exact).norm() < 1.5 * (usual - exact).norm()
    assert not reasons()


@pytest.mark.parametrize(
    "make",
    [
        float_model,
        lambda: packed_model(format="mxfp4", head_dim=24, hidden_act="gelu"),
        lambda: packed_model(tie_word_embeddings=True).train(),
        lambda: packed_model("gemma2", attn_implementation="eager"),
        lambda: torch_fp4.quantize_model(float_model(), "nvfp4", skip="k_proj"),
        lambda: torch_fp4.quantize_model(float_model("gpt_oss"), "mxfp4", skip="self_attn"),
    ],
    ids=["float", "other-sizes", "tied", "eager", "partly-packed", "packed-experts"],
)
def test_other_kinds_of_layer(make, device, compare):
    compare(make().to(device))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_prompt_takes_the_fused_norms_and_forward_does_not(family, monkeypatch):
    model, calls = prepare_for_generation(packed_model(family)), []
    kind = type(model.model.norm)
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda norm, x: calls.append(norm) or usual(norm, x))
    model.generate(TOKENS, max_new_tokens=2)
    assert not calls
    model(TOKENS)
    assert set(calls) == {each for each in model.modules() if type(each) is kind}


def test_autocast_to_the_models_own_dtype_changes_nothing(device, reasons):
    model = prepare_for_generation(packed_model("qwen3").to(device, torch.bfloat16))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS.to(device), **options)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert_same_results(expected, model.generate(TOKENS.to(device), **options))
    assert not reasons()


def test_activations_stay_quantised(compare):
    compare(torch_fp4.quantize_model(float_model(), "mxfp4", quantize_x=True))


def test_a_model_that_also_takes_images(compare):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
        image_token_index=14,
        tie_word_embeddings=False,
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    image = {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": (TOKENS == 14).long()}
    compare(model, inputs={"input_ids": TOKENS, **image})


def test_the_text_of_other_models_that_take_images(compare):
    pixtral = {"model_type": "pixtral", "num_hidden_layers": 0, "hidden_size": 32, "head_dim": 2}
    for config in (
        transformers.Gemma4Config(text_config=config_of("gemma4_text")),
        transformers.Mistral3Config(text_config=config_of("mistral"), vision_config=pixtral),
    ):
        compare(randomized(transformers.AutoModelForImageTextToText.from_config(config)))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3, "eos_token_id": list(range(30))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(60)), "min_new_tokens": 7},
        {"max_new_tokens": 1},
        {"max_new_tokens": 6},
        {"max_new_tokens": None, "max_length": 15},
        {"max_new_tokens": 10**9, "eos_token_id": list(range(30))},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options, device, compare):
    compare(packed_model().to(device), **options)


def test_other_forms_of_prompt(device, compare):
    model = packed_model().to(device)
    compare(model, inputs={"inputs_embeds": torch.randn(2, 4, 64)})
    compare(model, inputs={"inputs": PADDED["input_ids"]})  # the padding token implies the mask
    compare(model, inputs={"input_ids": TOKENS, "position_ids": 3 * torch.arange(8)[None]})
    config = transformers.GenerationConfig(max_new_tokens=4)
    expected = model.generate(TOKENS.to(device), config).tolist()
    assert prepare_for_generation(model).generate(TOKENS.to(device), config).tolist() == expected
    assert model.generate(TOKENS, config).tolist() == expected


def test_streamers_and_criteria_see_what_they_usually_do(device, reasons):
    def observe(model):
        listener, lengths = Listener(), []

        def rows_stop_in_turn(tokens, scores):
            lengths.append(tokens.shape[1])
            return torch.tensor([lengths[-1] >= 11, lengths[-1] >= 15], device=device)

        prompt, criteria = PADDED["input_ids"].to(device), [rows_stop_in_turn]
        tokens = model.generate(
            prompt, max_new_tokens=20, eos_token_id=1, streamer=listener, stopping_criteria=criteria
        )
        assert {each.device.type for each in listener.heard} == {"cpu"}
        return tokens.tolist(), [each.tolist() for each in listener.heard], lengths

    model = packed_model().to(device)
    expected = observe(model)
    assert observe(prepare_for_generation(model)) == expected
    assert (expected[0][0][11:], expected[2], reasons()) == ([0] * 4, list(range(9, 16)), [])


@pytest.mark.parametrize("where", ["call", "config", "model"])
def test_stop_strings(where, reasons):
    import tokenizers

    letters = {chr(ord("0") + index): index for index in range(80)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend)
    model = packed_model()
    expected = model.generate(TOKENS, max_new_tokens=6)
    options = {"stop_strings": [tokenizer.decode(expected[0, -3:])], "max_new_tokens": 20}
    if where != "call":
        config = transformers.GenerationConfig(**options)
        options = {"generation_config": config} if where == "config" else {}
        model.generation_config = config if where == "model" else model.generation_config
    for _ in range(2):
        tokens = prepare_for_generation(model).generate(TOKENS, tokenizer=tokenizer, **options)
        assert (tokens.tolist(), reasons()) == (expected.tolist(), [])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("stop", [9, 13, 14, 16])  # at once, and around the end of a segment
def test_turns_continue_from_the_cache(family, stop, device, compare):
    usual = packed_model(family).to(device)
    models = usual, prepare_for_generation(copy.deepcopy(usual))
    criteria = [lambda tokens, _: torch.full([2], tokens.shape[1] == stop, device=device)]
    firsts = compare(*models, stopping_criteria=criteria)
    caches = [next(iter(cache_of(first).values())) for first in firsts]
    assert [cache.get_seq_length() for cache in caches] == [stop - 1] * 2

    tokens = torch.cat([firsts[0].sequences, PADDED["input_ids"].to(device)], dim=1)
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.cat(
        [PADDED["attention_mask"], torch.ones(2, stop - 8), PADDED["attention_mask"]], 1
    )
    seconds = [
        model.generate(tokens, attention_mask=mask.long().to(device), **cache_of(first), **options)
        for model, first in zip(models, firsts, strict=True)
    ]
    assert_same_results(*seconds)
    for expected, actual in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(actual.keys, expected.keys, rtol=2e-3, atol=2e-3)


def test_an_interrupted_call_leaves_the_model_usable(device, compare):
    class Impatient(Listener):
        def put(self, tokens):
            super().put(tokens)
            if len(self.heard) == 4:
                raise KeyboardInterrupt

    usual = packed_model().to(device)
    prepared = prepare_for_generation(copy.deepcopy(usual))
    with pytest.raises(KeyboardInterrupt):
        prepared.generate(TOKENS.to(device), max_new_tokens=9, streamer=Impatient())
    with torch.inference_mode():
        compare(usual, prepared)
    compare(usual, prepared)


def test_threads(device):
    model, prompts = packed_model().to(device), [TOKENS[:, :n].to(device) for n in (2, 5, 8)]
    expected, actual = [model.generate(each, max_new_tokens=12).tolist() for each in prompts], {}

    def answer(index):
        actual[index] = model.generate(prompts[index], max_new_tokens=12).tolist()

    prepare_for_generation(model)
    threads = [threading.Thread(target=answer, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert actual == dict(enumerate(expected))


def with_adapter(model, config=None, **options):
    peft = pytest.importorskip("peft")
    options = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, config or peft.LoraConfig(**options)).eval()


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=str)
def test_adapters_can_be_switched_between_calls(targets, device, compare):
    usual = with_adapter(packed_model().to(device), target_modules=targets)
    prepared = prepare_for_generation(copy.deepcopy(usual))
    adapted, _ = compare(usual, prepared)
    with usual.disable_adapter(), prepared.disable_adapter():
        plain, _ = compare(usual, prepared)
    assert adapted.sequences.tolist() != plain.sequences.tolist()


def test_later_changes_to_the_model_count(device, compare):
    usual = packed_model().to(device)
    prepared = prepare_for_generation(copy.deepcopy(usual))
    compare(usual, prepared)
    for model in (usual, prepared):
        model.model.layers[0].mlp.down_proj.weight_global_scale = torch.tensor(0.01, device=device)
        model(TOKENS.to(device), output_hidden_states=True)  # leaves hooks
    compare(usual, prepared)


def steered(model):
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + 1)
    return model


def patched(model):
    model.model.norm.forward = torch.tanh
    return model


def prompt_tuned(model):
    peft = pytest.importorskip("peft")
    return with_adapter(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (gpt2, {}, "GPT2LMHeadModel is not one of the architectures"),
        (lambda: float_model("qwen3_moe"), {}, "experts are not quantised"),
        (lambda: float_model("gemma4_text", hidden_size_per_layer_input=8), {}, "config sets"),
        (lambda: steered(packed_model()), {}, "model.layers.0 has a hook"),
        (lambda: patched(packed_model()), {}, "the `forward` of model.norm has been replaced"),
        (lambda: prompt_tuned(packed_model()), {}, "adds tokens to the model's prompt"),
        (lambda: with_adapter(float_model(), use_dora=True), {}, "has a variant of LoRA"),
        (lambda: packed_model(attention_dropout=0.5).train(), {}, "in training mode"),
        (
            lambda: packed_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            {},
            "dynamic rotary embedding",
        ),
        (packed_model, {"num_beams": 2}, "asks for beam search"),
        (packed_model, {"use_cache": False}, "use_cache=False"),
        (packed_model, {"output_hidden_states": True}, "has output_hidden_states"),
    ],
)
def test_what_is_not_covered_falls_back_and_says_why_once(make, options, words, compare, reasons):
    usual = make()
    prepared = prepare_for_generation(prepare_for_generation(copy.deepcopy(usual)))
    for _ in range(2):
        compare(usual, prepared, falls_back=True, **options)
    assert words in reasons()[0]


def test_the_cpu_falls_back(monkeypatch, compare, reasons):
    monkeypatch.undo()
    compare(packed_model(), falls_back=True)
    assert "the model is on the CPU" in reasons()[0]


def test_a_module_that_cannot_generate_is_refused():
    with pytest.raises(TypeError, match="a transformers model that generates text, got LlamaModel"):
        prepare_for_generation(packed_model().model)


def test_a_prepared_model_runs_saves_and_copies(tmp_path, compare):
    usual = packed_model()
    prepared = prepare_for_generation(copy.deepcopy(usual))
    compare(usual, prepared)
    assert_same_logits(prepared, usual)
    torch_fp4.save_pretrained(prepared, tmp_path)
    assert_same_logits(torch_fp4.from_pretrained(tmp_path), usual)
    copies = copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))
    prepared.lm_head = None
    for each in copies:
        compare(usual, each)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_waits_do_not_grow_with_tokens_nor_memory_with_calls(family, monkeypatch):
    monkeypatch.setattr(decoder, "SEGMENT_STEPS", 64)
    model = prepare_for_generation(packed_model(family).to("cuda", torch.bfloat16))

    def waits(batch, length, count):
        prompt = torch.ones(batch, length, dtype=torch.long, device="cuda")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model.generate(prompt, max_new_tokens=count, do_sample=True, streamer=Listener())
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in caught)

    waits(4, 20, 40)
    assert waits(4, 20, 40) == waits(4, 20, 4) > 0
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for length in range(1, 20):
        waits(1 + length % 4, length, 4)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


@pytest.mark.cuda
def test_a_gpu_that_is_full_of_cached_memory(monkeypatch):
    model, prompt = prepare_for_generation(packed_model().cuda()), TOKENS.cuda()
    expected = model.generate(prompt, max_new_tokens=9)
    monkeypatch.setattr(graphs, "_recorders", {})  # so that there is no pool yet
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    share = (torch.cuda.memory_reserved() + 2**20) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        assert torch.equal(model.generate(prompt, max_new_tokens=9), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
