"""The benchmark of gpt-oss's shape, in miniature."""

import json

import pytest
import torch
from tiny_models import TOKENS, transformers

from benchmarks import moe_speed
from benchmarks.models import gpt_oss, llama


def test_every_variant_runs_and_one_may_fail_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(gpt_oss.EXPERTS, "broken", None)
    variants, path = ["mxfp4", "bf16-gather", "bf16-grouped"], tmp_path / "run.json"
    # The three layers must share one graph.
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(SystemExit, match=r"broken$"):
        moe_speed.main(["--tiny", "--json", str(path), "--variants", "broken", *variants])
    results = json.loads(path.read_text())["results"]
    assert [result["variant"] for result in results] == variants
    assert results[0]["weights_gb"] < results[1]["weights_gb"] / 2
    assert max(result["error"] for result in results) < 0.02


@torch.no_grad()
def test_the_model_is_gpt_oss(monkeypatch):
    monkeypatch.setattr(llama, "WEIGHT_DEVIATION", 0.2)
    shape = moe_speed.TINY.shape
    ours = gpt_oss.random_gpt_oss(shape, "bf16-gather", torch.device("cpu")).float()
    config = transformers.GptOssConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocabulary,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        rope_parameters={"rope_type": "default", "rope_theta": llama._ROPE_BASE},
    )
    renamings = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "attention.": "self_attn.",
        **{f"{name}.weight": f"{name}_proj" for name in ("gate_up", "down")},
        **{f"{name}.bias": f"{name}_proj_bias" for name in ("gate_up", "down")},
    }
    state = {}
    for name, tensor in ours.state_dict().items():
        for old, new in renamings.items():
            name = name.replace(old, new)
        name = name if name.startswith("lm_head") else f"model.{name}"
        if "qkv" in name:
            names = [name.replace("qkv", each) for each in "qkv"]
            state.update(zip(names, tensor.split(shape.qkv_widths), strict=True))
        else:
            state[name] = tensor.mT if tensor.dim() == 3 else tensor
    theirs = transformers.GptOssForCausalLM(config).eval()
    theirs.load_state_dict(state)

    session = llama.Session(ours, 16)
    session.prefill(TOKENS[:, :-1], llama.Layer.forward)
    session.token.copy_(TOKENS[:, -1:])
    expected = theirs(TOKENS).logits[:, -1]
    torch.testing.assert_close(session.decode(llama.Layer.forward), expected, rtol=0, atol=1e-3)
