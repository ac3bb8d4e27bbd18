"""Checkpoints with a packed embedding, which stays packed, as does a head that is tied to it."""

import copy
import pickle
import re

import pytest
import torch
from exporters import compressed_tensors, export, modelopt
from tiny_families import float_model
from tiny_models import (
    TOKENS,
    assert_compiles,
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_tensors,
    llama,
    loaded_saved_and_loaded,
    logits,
    transformers,
)
from vocabulary import assert_equal

from torch_fp4 import dequantize_model, from_pretrained, merge_adapter, save_pretrained

LAYERS = re.compile(r".*(embed_tokens|shared|_proj)\.weight")
each_tying = pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])


def exported(folder, is_tied, family="llama", format="nvfp4", exporter=compressed_tensors):
    model = float_model(family, tie_word_embeddings=is_tied)
    return export(model, folder, exporter, format, layers=LAYERS)


@each_tying
@pytest.mark.parametrize(
    ("family", "format", "exporter"),
    [("llama", "nvfp4", modelopt), ("gemma3_text", "mxfp4", compressed_tensors)],
)
def test_saving_and_resuming(family, format, exporter, is_tied, integration, device, tmp_path):
    twin = exported(tmp_path / "first", is_tied, family, format, exporter)
    model, again, saved = loaded_saved_and_loaded(tmp_path, twin, device)
    embedding = model.get_input_embeddings()
    assert (embedding.format, embedding.weight.nbytes) == (format, 80 * 32)
    assert (model.lm_head.weight is embedding.weight) == is_tied
    assert [name for name in saved if "lm_head" in name] == ([] if is_tied else ["lm_head.weight"])
    again.cpu().get_input_embeddings().reset_parameters()
    again.load_state_dict(saved)
    assert_same_logits(again, twin)


@each_tying
def test_moving_casting_and_copying(is_tied, device, tmp_path):
    twin = exported(tmp_path, is_tied, "gemma")
    model = from_pretrained(tmp_path).to(device)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        weights = each.lm_head.weight, each.model.embed_tokens.weight
        assert (weights[0].data_ptr() == weights[1].data_ptr()) == is_tied
        assert_same_logits(each, twin)
    save_pretrained(each, tmp_path / "again")
    for dtype in (torch.bfloat16, torch.float16):
        expected = copy.deepcopy(twin).to(dtype).get_input_embeddings()(TOKENS)
        for each in (copy.deepcopy(model).to(dtype), from_pretrained(tmp_path, dtype=dtype)):
            assert_equal(each.get_input_embeddings()(TOKENS.to(each.device)).cpu(), expected)


def test_the_scale_is_rounded_as_the_float_module_rounds_it(tmp_path):
    source = float_model("gemma", hidden_size=96)
    twin = export(source, tmp_path, compressed_tensors, "nvfp4", layers=LAYERS).bfloat16()
    embedding = from_pretrained(tmp_path, dtype="bfloat16").get_input_embeddings()
    assert_equal(embedding(TOKENS), twin.get_input_embeddings()(TOKENS))


def test_only_the_rows_looked_up_are_unpacked(tmp_path):
    twin = exported(tmp_path, False)
    embedding = from_pretrained(tmp_path).get_input_embeddings()
    with torch.profiler.profile(record_shapes=True) as profile:
        embedding(TOKENS)
    unpacked = [each.input_shapes[0] for each in profile.events() if each.name == "fp4::dequantize"]
    assert {tuple(each) for each in unpacked} == {(1, 8, 32)}
    for ids in (torch.tensor(79), torch.zeros(2, 0, dtype=torch.int32)):
        torch.testing.assert_close(embedding(ids), twin.get_input_embeddings()(ids))
    with pytest.raises(IndexError):
        embedding(torch.tensor([80]))


def test_compiling_and_generating(device, tmp_path, monkeypatch):
    twin = exported(tmp_path, True, "gemma")
    model = from_pretrained(tmp_path, device=device)
    assert_compiles(torch.nn.Sequential(model.model.embed_tokens, model.lm_head), TOKENS.to(device))
    assert_same_tokens_once_prepared(model, twin, monkeypatch)


@each_tying
def test_offloading(is_tied, load, tmp_path):
    twin = exported(tmp_path, is_tied)
    rest = dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb"), "cpu")
    places = {"model.embed_tokens": "disk", "lm_head": "disk"} | rest
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_input_embeddings().weight.is_meta
    torch.testing.assert_close(model(TOKENS).logits, logits(twin), rtol=1e-3, atol=1e-3)


@each_tying
def test_resizing_expands_it(is_tied, tmp_path, caplog):
    twin = exported(tmp_path / "first", is_tied, "gemma")
    model = from_pretrained(tmp_path / "first")
    assert model.resize_token_embeddings(80).format == "nvfp4"
    for each in (model, twin):
        each.resize_token_embeddings(72)
    assert "(resize_token_embeddings changes its size): model.embed_tokens" in caplog.text
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    save_pretrained(model, tmp_path / "again")
    for each in (model, from_pretrained(tmp_path / "again")):
        assert_same_logits(each, twin)


def test_one_embedding_for_an_encoder_and_a_decoder(tmp_path):
    sizes = {"vocab_size": 80, "d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.BartConfig(
        **sizes, encoder_layers=1, decoder_layers=1, scale_embedding=True, init_std=0.2
    )
    source = transformers.BartForConditionalGeneration(config)
    twin = export(source, tmp_path / "first", modelopt, "nvfp4", layers=LAYERS)
    save_pretrained(from_pretrained(tmp_path / "first"), tmp_path / "again")
    model = from_pretrained(tmp_path / "again")
    assert model.model.decoder.embed_tokens.weight is model.model.shared.weight
    assert model.lm_head.format == "nvfp4"
    assert_same_logits(model, twin)


def test_one_whose_weight_is_read_is_expanded(load, tmp_path, caplog):
    twin = exported(tmp_path, True, "gemma4_text")
    assert_same_logits(load(tmp_path), twin)
    assert "reads its weight directly): model.embed_tokens" in caplog.text


def test_one_that_is_tied_to_a_stored_head_is_expanded(load, tmp_path, caplog):
    twin = export(llama(tie_word_embeddings=True), tmp_path, modelopt, "nvfp4", layers=LAYERS)
    head = twin.lm_head.weight.detach().clone()
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": head}))
    assert_same_logits(load(tmp_path), twin)
    assert "tied to lm_head, which is stored in float): model.embed_tokens" in caplog.text


def test_one_that_would_leave_no_float_weight_is_expanded(tmp_path, caplog):
    twin = exported(tmp_path / "first", True, "olmo")
    save_pretrained(from_pretrained(tmp_path / "first"), tmp_path / "again")
    assert "it has no other): model.embed_tokens" in caplog.text
    assert_same_logits(from_pretrained(tmp_path / "again"), twin)


def test_lora_on_it(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    twin = adapted(exported(tmp_path, False, "gemma"))
    model = adapted(from_pretrained(tmp_path))
    assert_same_logits(model, twin)
    with pytest.raises(ValueError, match="cannot be merged into the bytes of a packed embedding"):
        merge_adapter(model)
    assert_same_logits(merge_adapter(dequantize_model(model)), twin)


@each_tying
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [3, 14]}]
)
def test_an_adapter_that_trains_its_rows_expands_it(settings, is_tied, tmp_path):
    from tiny_adapters import peft, trained

    twin = trained(exported(tmp_path, is_tied, "gemma"), peft.LoraConfig(**settings))
    twin.save_pretrained(tmp_path / "adapter")
    model = from_pretrained(tmp_path)
    model.enable_input_require_grads()  # a hook, as gradient checkpointing adds
    with pytest.raises(ValueError, match=r"DoRA needs the float weight of model\.embed_tokens"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True))
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), twin)


@pytest.mark.parametrize("how", ["dequantize_model", "a float state", "TRL"])
def test_a_tied_pair_is_expanded_together(how, tmp_path):
    twin = exported(tmp_path, True, "gemma")
    model = from_pretrained(tmp_path)
    if how == "a float state":
        model.load_state_dict({"model.embed_tokens.weight": twin.lm_head.weight}, strict=False)
    else:
        model.add_model_tags("trl") if how == "TRL" else dequantize_model(model)
    assert type(model.get_input_embeddings()) is type(twin.get_input_embeddings())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.tie_weights(recompute_mapping=False)
    assert_same_logits(model, twin)
