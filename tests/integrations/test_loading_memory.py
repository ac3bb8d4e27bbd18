"""The peak memory of loading and of quantising, as Linux counts it: mapped files are included."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import gpt_oss, llama, qwen3_moe

from torch_fp4 import quantize_model, save_pretrained

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="not Linux")
PROGRAM = """
import pathlib, re, torch_fp4
from torch_fp4._cli import main
from torch_fp4.integrations.transformers import Fp4Config
from transformers import AutoModelForCausalLM, GptOssForCausalLM, Qwen3MoeForCausalLM

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

kept, peaks = [], []  # so that no model finds the memory of the one before
for folder in {folders}:
    for load in [{loaders}]:
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmRSS")
        kept.append(load(folder))
        peaks.append(1024 * (kilobytes("VmHWM") - before))
print()
print(*peaks)
"""


@pytest.fixture
def peaks(fresh_python, tmp_path):
    """For each model, the peak of each loader. A small one goes first, for the imports."""

    def measure(names, *loaders):
        folders = [str(tmp_path / name) for name in ("small", *names)]
        program = PROGRAM.format(folders=folders, loaders=", ".join(loaders))
        # glibc then returns these small tensors' memory at once, as it does a real model's.
        output = fresh_python(program, MALLOC_MMAP_THRESHOLD_=str(2**17))
        table = torch.tensor([int(each) for each in output.splitlines()[-1].split()])
        return dict(zip(names, table.view(-1, len(loaders))[1:].tolist(), strict=True))

    return measure


def filled_with_ones(make):
    with torch.device("meta"):
        model = make().bfloat16()
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    return model


def test_loading(peaks, tmp_path):
    makers = {
        "dense": lambda: quantize_model(llama(hidden_size=2048, intermediate_size=8192), "nvfp4"),
        "layers": lambda: quantize_model(
            qwen3_moe(hidden_size=2048, moe_intermediate_size=2048), "nvfp4"
        ),
        "stacks": lambda: quantize_model(
            gpt_oss(hidden_size=2048, intermediate_size=2048), "mxfp4", skip="self_attn"
        ),
    }
    for name, make in makers.items():
        save_pretrained(filled_with_ones(make), tmp_path / name)
    save_pretrained(quantize_model(llama(), "nvfp4"), tmp_path / "small")
    loaders = "torch_fp4.from_pretrained", "AutoModelForCausalLM.from_pretrained"
    for name, found in peaks(makers, *loaders).items():
        sizes = [each.nbytes for each in load_file(tmp_path / name / "model.safetensors").values()]
        for peak in found:
            assert 0.5 * sum(sizes) < peak < 1.2 * sum(sizes) + max(sizes), name


def test_quantising(peaks, tmp_path):
    layers, sizes = 8, {"hidden_size": 1024}
    makers = {
        "dense": lambda: llama(**sizes, intermediate_size=1024, num_hidden_layers=layers),
        "layers": lambda: qwen3_moe(
            **sizes, moe_intermediate_size=256, num_experts=8, num_hidden_layers=layers
        ),
        "stacks": lambda: gpt_oss(**sizes, intermediate_size=512, num_hidden_layers=layers),
    }
    for name, make in makers.items():
        filled_with_ones(make).save_pretrained(tmp_path / name)
    llama().save_pretrained(tmp_path / "small")
    loaders = (
        "lambda folder: AutoModelForCausalLM.from_pretrained("
        "folder, quantization_config=Fp4Config(rule='max'))",
        "lambda folder: main(['quantize', folder, folder + '-fp4', '--rule=max', '--device=cpu'])",
    )
    for name, found in peaks(makers, *loaders).items():
        whole, packed = (
            (tmp_path / each / "model.safetensors").stat().st_size for each in (name, f"{name}-fp4")
        )
        for peak in found:
            assert 0.5 * packed < peak < packed + 2 * whole / layers, name
