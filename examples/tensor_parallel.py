"""Split an FP4 Llama, Qwen3-MoE or gpt-oss over processes, and compare with the whole model.

    python -m torch_fp4 quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-nvfp4
    torchrun --nproc-per-node 3 examples/tensor_parallel.py smol-nvfp4

Each process takes a GPU if there are enough, and otherwise all use the CPU. It has been run on CPU
processes, and not on several GPUs.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ParallelStyle
from transformers import AutoConfig

import torch_fp4
from torch_fp4.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel


def load_split(checkpoint: str, mesh: DeviceMesh) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(checkpoint)
    plan: dict[str, ParallelStyle] = {}
    if hasattr(config, "num_experts_per_tok"):
        plan["model.layers.*.mlp.experts"] = ExpertParallel()
    else:
        plan["model.layers.*.mlp.gate_proj"] = ColwiseParallel()
        plan["model.layers.*.mlp.up_proj"] = ColwiseParallel()
        plan["model.layers.*.mlp.down_proj"] = RowwiseParallel()
    # A rank needs whole heads, and gpt-oss has a sink for each that would have to be split too.
    if config.num_key_value_heads % mesh.size() == 0 and config.model_type != "gpt_oss":
        plan["model.layers.*.self_attn.[qkv]_proj"] = ColwiseParallel()
        plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    return torch_fp4.from_pretrained(
        checkpoint,
        dtype=torch.float32,  # so that rounding does not blur the comparison
        device=mesh.device_type,
        device_mesh=mesh,
        parallel_plan=plan,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the folder or hub name of an FP4 checkpoint")
    checkpoint = parser.parse_args().checkpoint
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    tokens = torch.arange(1, 17, device=device).unsqueeze(0)
    logits = load_split(checkpoint, mesh)(tokens).logits
    if dist.get_rank() == 0:
        whole = torch_fp4.from_pretrained(checkpoint, dtype=torch.float32, device=device)
        expected = whole(tokens).logits
        error = (logits - expected).norm() / expected.norm()
        print(f"{mesh.size()} ranks on {device}: the logits differ from one rank's by {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
