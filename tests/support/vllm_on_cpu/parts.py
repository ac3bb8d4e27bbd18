"""Runs the fusion pass, or a layer of experts, with no model around it."""

import contextlib

import torch
import vllm
from vllm.config import set_current_vllm_config

import torch_fp4
from torch_fp4._testing import reference
from vllm_on_cpu.rank import allowing_no_gate, log


def folded(case):
    """The ops of ours that the pass leaves in a small graph, and the error that it brings."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    from torch_fp4.integrations._vllm.fusion import FusionPass

    options = {"format": "mxfp4", "precision": "fp8" if case == "fp8" else "exact"}

    def layers(x, gain, *weights):
        def linear(x, which):
            return torch.ops.fp4.gemm(x, *weights[2 * which : 2 * which + 2], **options)

        first, residual = linear(x, 0), x[:1] if case == "broadcast residual" else x
        gain = gain.float() + 1 if case == "shifted norm" else gain
        normed, total = torch.ops.vllm_ir.fused_add_rms_norm(first, residual, gain, 0.1)
        both = linear(normed, 1)
        gate, up = both[..., :64], both[..., 64:]
        gate, up = (up, gate) if case == "up before gate" else (gate, up)
        activated = gate * torch.sigmoid(gate if case == "sigmoid" else up)
        if "sigmoid" not in case:
            activated = torch.nn.functional.silu(gate.double() if case == "wide gate" else gate)
        seen = {"norm is read": normed, "product is read": first, "up is read": up}.get(case, x)
        return linear((activated * up).to(x.dtype), 0) + total + seen

    weights = [torch_fp4.quantize(torch.randn(n, 64) / 8, "mxfp4") for n in (64, 128)]
    inputs = [torch.randn(3, 64), torch.rand(64), *(x for w in weights for x in (w.codes, w.scale))]
    graph = make_fx(layers, select_decomp_table(), tracing_mode="fake")(*inputs)
    graph.graph.eliminate_dead_code()
    FusionPass()(graph.graph)
    graph.recompile()
    ours = [node for node in graph.graph.nodes if str(node.target).startswith("fp4.")]
    names = [
        node.target._opname + ":fp8" * (node.kwargs.get("precision") == "fp8") for node in ours
    ]
    error = float((graph(*inputs) - layers(*inputs)).abs().max())
    return names, error, log


def check_benchmarked_experts(is_gpt_oss):
    """Runs the expert benchmark's own check on our layer, for the right routing and a wrong one."""
    from benchmarks import vllm_experts

    vllm.plugins.load_general_plugins()
    shape, cpu = vllm_experts.Shape(8, 64, 96, 2, is_gpt_oss), torch.device("cpu")
    inputs, passed = vllm_experts.draw_inputs(shape, 5, cpu), []
    with vllm_experts.one_rank(cpu), vllm_experts.calls_of(shape, "torch_fp4", cpu, 2) as calls:
        for index, call in enumerate(calls(inputs)[:2]):
            with contextlib.suppress(AssertionError):
                vllm_experts.check(vllm_experts.exact_result(shape, *inputs[1]), call())
                passed.append(index)
    return passed


def experts_alone(tensors, inputs, activation, **gate):
    """One layer of two experts, for the activations whose models need vLLM's compiled code."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe import layer
    from vllm.model_executor.layers.quantization import get_quantization_config

    from benchmarks.vllm_experts import one_rank

    vllm.plugins.load_general_plugins()
    make = getattr(layer, "FusedMoEFactory", None) or layer.FusedMoE
    settings = get_quantization_config("modelopt_fp4").from_config({"quant_algo": "NVFP4"})
    if activation.endswith("no_mul"):
        gate["ckpt_names"] = ("up_proj", "down_proj", "" if make.__name__ == "FusedMoE" else None)
    with one_rank(torch.device("cpu")), set_current_vllm_config(VllmConfig()):
        options = {"quant_config": settings, "prefix": "experts", "activation": activation}
        with allowing_no_gate():
            experts = make(2, 2, 64, 32, **options, **gate).routed_experts
    list(experts.load_weights(tensors.items()))
    return experts.forward_modular(*inputs)


def marlin_scales(scale, format):
    """The bytes of vLLM's scales for Marlin, and its global scale for a layer whose own is 1."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    block_size = reference.BLOCK_SIZE[format]
    values = reference.decode_scales(torch.tensor(scale), format).T.bfloat16()
    k, n = len(values) * block_size, len(scale)
    values = marlin_utils.marlin_permute_scales(values, k, n, block_size)
    if format == "mxfp4":
        laid_out, global_scale = marlin_utils_fp4.mxfp4_marlin_process_scales(values), None
    else:
        laid_out, factor = marlin_utils_fp4.nvfp4_marlin_process_scales(values)
        global_scale = marlin_utils_fp4.nvfp4_marlin_process_global_scale(1 / factor, values.dtype)
    return laid_out.view(torch.uint8).tolist(), global_scale
