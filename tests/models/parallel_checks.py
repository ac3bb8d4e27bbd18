"""What each rank of test_parallel.py runs: `parallel_checks.py DEVICE RANKS FOLDER`."""

import copy
import dataclasses
import datetime
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradient_checks import assert_grouped_or_gated
from precisions import precisions_of
from test_gradients import assert_gradients, differentiable
from tiny_experts import GPT_OSS_GATE, exact_result, random_experts, random_inputs, relative_error
from tiny_models import (
    TOKENS,
    assert_same_logits,
    gpt_oss,
    llama,
    logits,
    packed_names,
    qwen3_moe,
    rounded_copy,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import GptOssForCausalLM, LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401 (imported once, before the fork)
from vocabulary import FORMATS, assert_all, assert_equal

from torch_fp4 import Quantized, from_pretrained, fuse_projections, quantize_model, save_pretrained
from torch_fp4._checkpoints import scales
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._linear import assemble
from torch_fp4.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel, _rules
from torch_fp4.parallel._layers import share

fp4 = torch.ops.fp4
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensor_parallel.py"))
# Over 2 and 3 ranks, both the heads and the uneven shares of the MLP cut MXFP4 blocks.
LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}
MLP_PLAN = {
    "model.layers.*.mlp.[gu]*": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}
WHOLE = Replicate()


def spread(arguments, mesh, **placements):
    """Each tensor as a DTensor that is replicated, unless `placements` names it."""

    def place(name, tensor):
        where = placements.get(name, [WHOLE] * mesh.ndim)
        return distribute_tensor(tensor, mesh, where, src_data_rank=None)

    return {
        name: place(name, value) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


def assert_product(case, mesh, result, **placements):
    has_gradient = case.x not in ("packed", "fp8")
    device = mesh.device_type
    operands = differentiable(case, device) if has_gradient else case.build(device)
    arguments = spread(operands.arguments(), mesh, **placements)
    y = operands.op(**arguments)
    assert list(y.placements) == result, (case, y.placements)
    y = y.full_tensor()
    with torch.no_grad():
        operands.assert_close(y)
    if has_gradient:
        grad = torch.randn_like(y)
        y.backward(grad)
        operands.x.grad = arguments["x"].grad.full_tensor()
        if case.bias:
            operands.bias.grad = arguments["bias"].grad.full_tensor()
        is_plain = case.op_name == case.op
        (assert_gradients if is_plain else assert_grouped_or_gated)(operands, grad)


def check_products(mesh, folder):
    for format in FORMATS:
        plain = Case(format, 7, 25, 192, w_global_scale="row", bias="row")
        wide = dataclasses.replace(plain, out_dtype=torch.float32)
        fused = dataclasses.replace(plain, quantize_x=True, x_global_scale="row")
        packed = dataclasses.replace(plain, x="packed", x_global_scale="tensor")
        for case in (plain, fused, packed):
            assert_product(case, mesh, [Shard(1)], w=[Shard(0)], w_scale=[Shard(0)])
            assert_product(case, mesh, [WHOLE], w=[Shard(1)], x=[Shard(1)])
            # DTensor would round each rank's part of the gradient of a 16-bit bias.
            case = dataclasses.replace(case, out_dtype=torch.float32)
            assert_product(case, mesh, [Shard(0)], x=[Shard(0)])
        assert_product(wide, mesh, [Partial()], w=[Shard(1)])
    assert_product(Case("nvfp4", 3, 1, 16, bias="row"), mesh, [Shard(1)], w=[Shard(0)])
    assert_product(Case("nvfp4", 1, 8, 96, op="gemv"), mesh, [WHOLE], w=[Shard(1)])
    assert_product(
        Case("nvfp4", 6, 8, 96, w_scale_layout="blocked"), mesh, [Shard(0)], x=[Shard(0)]
    )
    for op, m in (("gemm", 4), ("gemv", 1)):
        batch = Case(
            "mxfp4", m, 9, 64, 5, "float32", op=op, w_global_scale="slice", bias="shared_row"
        )
        assert_product(batch, mesh, [Shard(0)], w=[Shard(0)])
        assert_product(batch, mesh, [Shard(2 if op == "gemm" else 1)], w=[Shard(1)])


def check_grouped_and_gated_products(mesh, folder):
    # Of three ranks, the last has none of four experts.
    options = {"w_global_scale": "row", "bias": "row"}
    grouped = Case("nvfp4", 14, 24, 96, group_sizes=(3, 0, 5, 4), **options)
    for case in (grouped, dataclasses.replace(grouped, gate="gpt-oss")):
        assert_product(case, mesh, [Partial()], w=[Shard(0)], offsets=[Shard(0)])
        assert_product(case, mesh, [Shard(1)], w=[Shard(1)])
        assert_product(case, mesh, [WHOLE], x=[Shard(0)])
    assert_product(grouped, mesh, [WHOLE], w=[Shard(2)])
    halves = Case("mxfp4", 9, 10, 64, group_sizes=(0, 0, 2, 6, 1), gate="halves", bias="shared_row")
    assert_product(halves, mesh, [Partial()], w=[Shard(0)])
    assert_product(
        Case("mxfp4", 7, 24, 64, gate="gpt-oss", **options), mesh, [Shard(1)], w=[Shard(0)]
    )
    dense = Case("mxfp4", 7, 10, 64, x="float32", gate="halves", **options)
    assert_product(dense, mesh, [Shard(0)], x=[Shard(0)])
    for shape in ((mesh.size(), 1), (1, mesh.size())):
        grid = init_device_mesh(mesh.device_type, shape)
        assert_product(grouped, grid, [WHOLE, WHOLE], w=[Shard(0), Shard(2)])

    refusals = [("halves", 0, "must be interleaved"), ("gpt-oss", 1, "the gate needs whole sums")]
    if mesh.size() > 1:
        refusals.append(("gpt-oss", 0, "gate and up pairs, got 10 rows"))
    for gate, dim, message in refusals:
        operands = Case("nvfp4", 2, 10, 96, gate=gate).build(mesh.device_type)
        with pytest.raises(ValueError, match=message):
            fp4.swiglu(**spread(operands.arguments(), mesh, w=[Shard(dim)]))


def check_a_mesh_of_two_dimensions(mesh, folder):
    case = Case("nvfp4", 7, 25, 96, w_global_scale="tensor", bias="row")
    for shape in ((mesh.size(), 1), (1, mesh.size())):
        grid = init_device_mesh(mesh.device_type, shape)
        assert_product(case, grid, [Shard(1), WHOLE], w=[Shard(0), Shard(1)])
    with pytest.raises(ValueError, match="device_mesh must have 1 dimension, got 2"):
        parallelize_module(layer_of(case.build()), grid, ColwiseParallel())


def check_conversions(mesh, folder):
    x = torch.randn(7, 192, device=mesh.device_type)
    global_scale = torch.rand(7, device=mesh.device_type) + 0.5
    for format, dim in zip(FORMATS, (0, 1), strict=True):
        given = spread({"x": x, "global_scale": global_scale}, mesh, x=[Shard(dim)])
        codes, scale = fp4.quantize(format=format, **given)
        values = fp4.dequantize(codes, scale, given["global_scale"])
        assert codes.placements == scale.placements == values.placements == (Shard(dim),)
        whole = codes.full_tensor(), scale.full_tensor()
        reference.assert_quantized(whole, x, format, global_scale)
        expected = reference.dequantize(*whole, format, global_scale)
        torch.testing.assert_close(values.full_tensor(), expected.float())


def check_refusals(mesh, folder):
    def call(case, **placements):
        fp4.gemm(**spread(case.build(mesh.device_type).arguments(), mesh, **placements))

    if mesh.size() > 1:
        cut = f"whole nvfp4 blocks of 16, got K = 80 over {mesh.size()} ranks"
        with pytest.raises(ValueError, match=cut):
            call(Case("nvfp4", 2, 8, 80), w=[Shard(1)])
        x = distribute_tensor(torch.ones(2, 80), mesh, [Shard(1)])
        with pytest.raises(ValueError, match=cut):
            fp4.quantize(x, "nvfp4")
        codes, scale = fp4.quantize(x.redistribute(placements=[WHOLE]), "nvfp4")
        with pytest.raises(ValueError, match=cut):
            fp4.dequantize(codes.redistribute(placements=[Shard(1)]), scale)
        with pytest.raises(ValueError, match="a float layer must have in_features a multiple"):
            parallelize_module(torch.nn.Linear(7, 4), mesh, RowwiseParallel())
    with pytest.raises(
        ValueError, match="w_scale_layout must be 'row' for an operand that is split"
    ):
        call(Case("nvfp4", 2, 8, 96, w_scale_layout="blocked"), w=[Shard(0)])
    operands = Case("nvfp4", 2, 8, 96).build(mesh.device_type)
    with pytest.raises(ValueError, match="x must be a DTensor"):
        fp4.gemm(**spread(operands.arguments(), mesh) | {"x": operands.x})
    layer = parallelize_module(layer_of(operands), mesh, RowwiseParallel())
    with pytest.raises(ValueError, match=f"this rank's {96 // mesh.size()} of 96 columns"):
        layer(input=operands.x[:, :5])
    with pytest.raises(TypeError, match="got a split Linear"):
        parallelize_module(layer, mesh, ColwiseParallel())
    fused = fuse_projections(quantize_model(llama(), "nvfp4"))
    with pytest.raises(TypeError, match="got FusedPart"):
        parallelize_module(fused, mesh, MLP_PLAN)
    with pytest.raises(ValueError, match="must be given together, got no parallel_plan"):
        from_pretrained(folder, device_mesh=mesh)
    with pytest.raises(ValueError, match=f"device must be {mesh.device_type} as device_mesh is"):
        from_pretrained(folder, device="meta", device_mesh=mesh, parallel_plan=MLP_PLAN)


def layer_of(operands):
    case = operands.case
    weight = Quantized(operands.w, operands.w_scale, operands.w_global_scale, case.format)
    bias = None if operands.bias is None else torch.nn.Parameter(operands.bias.detach())
    return copy.deepcopy(assemble(weight, bias, operands.x_global_scale, case.quantize_x))


def own_columns(tensor, mesh):
    return DTensor.from_local(tensor, mesh).redistribute(placements=[Shard(1)]).to_local()


def assert_layer(case, mesh, style, prepare=lambda layer: layer):
    operands = differentiable(case, mesh.device_type)
    # By default the first rank's weights count.
    seeded = dataclasses.replace(case, seed=mesh.get_local_rank()).build(mesh.device_type)
    layer = parallelize_module(layer_of(seeded), mesh, style)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    if isinstance(style, RowwiseParallel):
        y = prepare(layer)(own_columns(operands.x, mesh))
    else:
        whole = {"shape": torch.Size([case.m, case.n]), "stride": (case.n, 1)}
        y = DTensor.from_local(prepare(layer)(operands.x), mesh, [Shard(1)], **whole).full_tensor()
    with torch.no_grad():
        operands.assert_close(y)
    grad = torch.randn_like(y)
    y.backward(grad)
    operands.bias.grad = layer.bias.grad.full_tensor()
    assert_gradients(operands, grad)


def check_styles(mesh, folder):
    for case in (
        Case("nvfp4", 5, 25, 1856, w_global_scale="row", bias="row"),
        Case("mxfp4", 5, 25, 160, x="float32", bias="row"),
        Case("mxfp4", 5, 25, 32, bias="row", quantize_x=True),
        Case("nvfp4", 5, 25, 80, bias="row", quantize_x=True, x_global_scale="tensor"),
    ):
        for style in (ColwiseParallel(), RowwiseParallel()):
            assert_layer(case, mesh, style)


def check_styles_compile(mesh, folder):
    def compiled(layer):
        return torch.compile(layer, backend="aot_eager", fullgraph=True)

    if mesh.size() > 2:
        return  # tracing is slow, and two ranks already cut a block
    case = Case("nvfp4", 5, 24, 80, w_global_scale="tensor", bias="row")
    for style in (ColwiseParallel(), RowwiseParallel()):
        assert_layer(case, mesh, style, compiled)


def check_x_takes_its_scale_from_whole_rows(mesh, folder):
    for k in (80, 96):
        operands = Case("nvfp4", 5, 24, k, quantize_x=True, bias="row").build(mesh.device_type)
        layer = parallelize_module(layer_of(operands), mesh, RowwiseParallel())
        scales = torch.stack([reference.nvfp4_global_scale(row) for row in operands.x])
        with torch.inference_mode():
            y = layer(own_columns(operands.x, mesh))
        dataclasses.replace(operands, x_global_scale=scales).assert_close(y)


def check_operands_move_in_inference_mode(mesh, folder):
    operands = differentiable(Case("nvfp4", 5, 24, 96, bias="row"), mesh.device_type)
    for dim in (0, 1):
        arguments = spread(operands.arguments(), mesh, w=[Shard(dim)])
        with torch.inference_mode():
            operands.assert_close(fp4.gemm(**arguments).full_tensor())


def check_whole_models(mesh, folder):
    for format in FORMATS:
        original = llama(**LLAMA)
        packed = quantize_model(copy.deepcopy(original), format, skip="layers.1.self_attn")
        if mesh.get_local_rank() == 0:
            save_pretrained(packed, folder / format)
        dist.barrier()
        split = EXAMPLE["load_split"](folder / format, mesh)
        assert all(isinstance(split.get_submodule(n).weight, DTensor) for n in packed_names(packed))
        assert_same_logits(split, packed)
        exact = rounded_copy(original, packed_names(packed), format).double()
        torch.testing.assert_close(logits(split).double().cpu(), logits(exact), rtol=0, atol=1e-3)
    tokens = split.generate(TOKENS.to(split.device), max_new_tokens=3, do_sample=False)
    assert_equal(tokens.cpu(), exact.generate(TOKENS, max_new_tokens=3, do_sample=False))
    with pytest.raises(ValueError, match="model must be whole to be saved"):
        save_pretrained(split, folder / "split")


def is_mapped_from_a_checkpoint(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line.endswith(".safetensors")
    return False


def check_a_rank_copies_only_its_slice(mesh, folder):
    was_mapped = []

    class Watched(RowwiseParallel):
        def _apply(self, module, device_mesh):
            was_mapped.append(is_mapped_from_a_checkpoint(module.weight))
            return super()._apply(module, device_mesh)

    plan = MLP_PLAN | {"model.layers.*.mlp.down_proj": Watched()}
    options = {"device": mesh.device_type, "device_mesh": mesh, "parallel_plan": plan}
    model = from_pretrained(folder / "nvfp4", **options)
    assert was_mapped == [True, True]
    for name, tensor in model.state_dict().items():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        assert not is_mapped_from_a_checkpoint(local), name
        if "mlp" in name and name.endswith("weight"):
            # A share, and at most two more blocks in each of 96 rows.
            assert local.untyped_storage().nbytes() <= 96 * (80 / mesh.size() + 16), name
    assert model.lm_head.weight is model.model.embed_tokens.weight


def check_expert_style(mesh, folder):
    device = mesh.device_type
    for count, tokens in ((5, 7), (4, 1), (1, 200)):
        whole = random_experts("nvfp4", device, count, bias=True, **GPT_OSS_GATE)
        split = copy.deepcopy(whole)
        if mesh.get_local_rank():
            split.down.reset_parameters()  # by default the first rank's weights count
        parallelize_module(split, mesh, ExpertParallel())
        x, index, weights = random_inputs(tokens, device, count=count)
        inputs, grad = (x.requires_grad_(), index, weights.requires_grad_()), torch.randn_like(x)
        is_compiled = mesh.size() == 2 and count == 5  # tracing is slow
        run = torch.compile(split, backend="aot_eager", fullgraph=True) if is_compiled else split
        y, exact = run(*inputs), exact_result(whole, *inputs)
        *actual, of_bias = torch.autograd.grad(y, (x, weights, split.gate_up.bias), grad)
        expected = torch.autograd.grad(exact, (x, weights, whole.gate_up.bias), grad.double())
        errors = map(relative_error, (y, *actual, of_bias.full_tensor()), (exact, *expected))
        assert max(errors) < 1e-3
    with pytest.raises(TypeError, match=r"not yet split, .* got a split Experts"):
        parallelize_module(split, mesh, ExpertParallel())


@torch.no_grad()
def check_parts_of_experts_are_added_in_float32(mesh, folder):
    experts = Experts(3, 32, 32, bias=True, format="mxfp4", device=mesh.device_type)
    experts.down.bias.copy_(torch.tensor([[256.0], [1.0], [-256.0]]))
    x, index = torch.zeros(1, 32).bfloat16(), torch.tensor([[0, 1, 2]])
    inputs = (
        each.to(mesh.device_type) for each in (x, index, torch.tensor([[1 + 2**-10, 0.5, 1]]))
    )
    assert_all(parallelize_module(experts, mesh, ExpertParallel())(*inputs), 0.75)


def check_precision(mesh, folder):
    device = mesh.device_type
    options = {"format": "nvfp4", "precision": "fp8", "device": device}
    experts = parallelize_module(Experts(5, 64, 32, **options), mesh, ExpertParallel())
    assert precisions_of(experts, *random_inputs(3, device)) == {"fp8"}
    for style, columns in ((ColwiseParallel(), 96), (RowwiseParallel(), 96 // mesh.size())):
        layer = parallelize_module(Linear(96, 12, **options), mesh, style)
        # A dispatch mode would see the call on DTensors, and not the rank's own.
        with mock.patch.object(_rules, "_own_part", wraps=_rules._own_part) as own_part:
            layer(torch.ones(3, columns, device=device))
        assert own_part.call_args.args[2]["precision"] == "fp8"


def check_models_of_experts(mesh, folder):
    for original, format, skip in (
        (qwen3_moe(num_experts=5), "nvfp4", ()),
        (gpt_oss(), "mxfp4", "self_attn"),
    ):
        packed = quantize_model(copy.deepcopy(original), format, skip=skip)
        path = folder / original.config.model_type
        if mesh.get_local_rank() == 0:
            save_pretrained(packed, path)
        dist.barrier()
        # Every block scale that is read is checked.
        with mock.patch.object(scales, "check_block_scales") as check:
            split = EXAMPLE["load_split"](path, mesh)
        assert_same_logits(split, packed)
        assert_same_logits(split, rounded_copy(original, packed_names(packed), format))

        experts = split.model.layers[0].mlp.experts
        held = share(experts.num_experts, mesh.size(), mesh.get_local_rank())
        found = (re.search(r"experts?[. ](\d)", call.args[0]) for call in check.call_args_list)
        assert {int(match[1]) for match in found if match} == set(held)
        for tensor in experts.state_dict().values():
            local = tensor.to_local()
            assert (len(local), local.untyped_storage().nbytes()) == (len(held), local.nbytes)
    with pytest.raises(ValueError, match="model must be whole to be saved"):
        save_pretrained(split, folder / "split")


def check_data_parallelism(mesh, folder):
    """Every rank has the same tokens, so the mean of their gradients is that of one."""
    whole = quantize_model(qwen3_moe().to(mesh.device_type), "nvfp4")
    replicated, sharded = DistributedDataParallel(copy.deepcopy(whole)), copy.deepcopy(whole)
    # The FSDP2 of torch 2.11 cannot shard integer parameters.
    integers = {each for each in sharded.parameters() if each.dtype == torch.uint8}
    ignored = integers if torch.__version__ < (2, 13) else None
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    tokens = TOKENS.to(mesh.device_type)
    for model in (whole, replicated, sharded):
        model(tokens, labels=tokens).loss.backward()
    expected = whole.model.embed_tokens.weight.grad
    torch.testing.assert_close(replicated.module.model.embed_tokens.weight.grad, expected)
    torch.testing.assert_close(sharded.model.embed_tokens.weight.grad.full_tensor(), expected)


def run_rank(rank, device, ranks, folder):
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(minutes=5),
    )
    mesh = init_device_mesh(device, (ranks,))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(mesh, folder)
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed", flush=True)


if __name__ == "__main__":
    device, ranks, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    if ranks == 1:
        run_rank(0, device, ranks, folder)
    else:
        # Forked ranks share the imports, which take longer than the checks.
        torch.multiprocessing.start_processes(
            run_rank, (device, ranks, folder), ranks, start_method="fork"
        )
