"""Stores a sample of all that users can store, with the torch_fp4 that is imported.

    python tests/release/write_fixtures.py tests/release/format1

Run it once for each format version, with that version's code. A folder that exists is refused.
"""

import json
import sys
from pathlib import Path

import interface
import torch
import transformers
from safetensors.torch import save_file
from stored_modules import Attention, Mlp

import torch_fp4

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 16,
    "initializer_range": 0.2,
}


def packed_models():
    experts = {"num_experts_per_tok": 2, "num_local_experts": 3}
    for name, config, format, skip in (
        ("llama", transformers.LlamaConfig(**SIZES, attention_bias=True), "nvfp4", ()),
        ("mixtral", transformers.MixtralConfig(**SIZES, **experts), "nvfp4", ()),
        ("gpt_oss", transformers.GptOssConfig(**SIZES, **experts), "mxfp4", "self_attn"),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        yield name, torch_fp4.quantize_model(model, format, skip=skip)


def packed_modules():
    """Each with the arguments of a call."""
    x = torch.randn(3, 64)
    linear = torch_fp4.nn.Linear.from_float(torch.nn.Linear(64, 8), "nvfp4")
    linear.quantize_x, linear.input_global_scale = True, torch.tensor(0.002)
    yield "linear", linear, (x,)

    experts = torch_fp4.nn.Experts(2, 64, 32, True, format="mxfp4", interleaved=True, limit=7.0)
    for projection in (experts.gate_up, experts.down):
        projection.weight.random_(256)
        projection.weight_scale.random_(122, 126)
        projection.bias.normal_()
    yield "experts", experts, (x, torch.tensor([[0, 1], [1, 0], [1, 1]]), torch.rand(3, 2))

    for name, module in (("fused_mlp", Mlp()), ("fused_attention", Attention())):
        yield name, torch_fp4.fuse_projections(torch_fp4.quantize_model(module, "nvfp4")), (x,)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    calls, tokens = {}, torch.tensor([[3, 14, 15, 9, 2, 6]])
    for name, model in packed_models():
        torch_fp4.save_pretrained(model, folder / name)
        torch.save(model.state_dict(), folder / f"{name}.state.pt")
        calls |= {f"{name}.0": tokens.clone(), f"{name}.result": model(tokens).logits}
    # The rest of a pickled model is transformers' own, and changes with its versions.
    torch.save(model.hf_quantizer, folder / "quantizer.pickle.pt")
    torch.save(
        torch_fp4.quantize(torch.arange(32.0)[None], "nvfp4"), folder / "quantized.pickle.pt"
    )

    for name, module, arguments in packed_modules():
        torch.save(module, folder / f"{name}.pickle.pt")
        torch.save(module.state_dict(), folder / f"{name}.state.pt")
        program = torch.export.export(module, arguments)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, folder / f"{name}.pt2")
        calls |= {f"{name}.{index}": each.clone() for index, each in enumerate(arguments)}
        calls[f"{name}.result"] = module(*arguments)
    save_file(calls, folder / "calls.safetensors")

    parts = (interface.signatures, interface.schemas, interface.flags)
    text = json.dumps({part.__name__: part() for part in parts}, indent=1)
    (folder / "interface.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
