"""vLLM's official wheel, without a GPU and without its compiled code.

vLLM builds, splits, loads, compiles and runs the model. There is no engine, and plain torch stands
in for attention and the router's top k. Import this in a process of its own.
"""

# ruff: noqa: E402
import atexit
import contextlib
import logging
import os
import pickle
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

os.environ["VLLM_TARGET_DEVICE"] = "cpu"
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class PlainPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "none"
        config.cache_config.block_size = config.cache_config.block_size or 16

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )


vllm.platforms._current_platform = PlainPlatform()
torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None
torch.ops._C.silu_and_mul = None  # looked up, and never called
torch.cpu._is_amx_tile_supported = lambda: False  # with AMX, float layers need the compiled code

import vllm.utils.torch_utils

vllm.utils.torch_utils.PIN_MEMORY = False
from vllm import distributed
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.model_executor.models import registry
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

import torch_fp4


def _attend(self, layer, query, key, value, *_, output, **__):
    q, k, v = (x.transpose(0, 1).float() for x in (query, key, value))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    n = len(query)
    hidden = torch.full((n, n), -torch.inf)
    scores = q @ k.mT * self.scale + hidden.triu(1) + hidden.tril(-(layer.sliding_window or n))
    if self.sinks is not None:
        scores = torch.cat([scores, self.sinks.float()[:, None, None].expand(-1, n, 1)], -1)
    output.copy_((scores.softmax(-1)[..., :n] @ v).transpose(0, 1))


def _top_k(hidden_states, gating_output, topk, renormalize, *_, **__):
    weights, index = gating_output.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, index.int(), None


CPUAttentionBackendImpl.forward = _attend
FixFunctionalizationPass.__call__ = lambda *_: None  # it concerns only the compiled ops
fused_topk_router.fused_topk = _top_k
registry._run_in_subprocess = lambda function: function()
atexit.register(os._exit, 0)  # taking vLLM's modules apart would take seconds


# A filter, as vLLM removes handlers when it sets logging up.
_log = []
logging.getLogger("vllm.torch_fp4").filters = [lambda record: _log.append(record.getMessage())]
_place = None


@contextlib.contextmanager
def as_rank(rank, ranks, store):
    global _place
    _place = (rank, ranks, store)
    _log.clear()
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextlib.contextmanager
def _configured(folder, dtype="float32", environment=(), compilation=None, stages=1, **options):
    """float32, which vLLM's configs would refuse, lets a test see the smallest mistake."""
    rank, ranks, store = _place
    vllm.plugins.load_general_plugins()
    from torch_fp4.integrations._vllm.configs import _Takeover

    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    with (
        mock.patch.object(_Takeover, "get_supported_act_dtypes", return_value=dtypes, create=True),
        mock.patch.dict(os.environ, environment),
    ):
        config = EngineArgs(
            model=str(folder),
            dtype=dtype,
            skip_tokenizer_init=True,
            max_model_len=64,
            enforce_eager=compilation is None,
            compilation_config={"custom_ops": ["none"], **(compilation or {})},
            tensor_parallel_size=ranks // stages,
            pipeline_parallel_size=stages,
            distributed_executor_backend="mp" if ranks > 1 else None,
            **options,
        ).create_engine_config()
        config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # as for a worker
        stance = torch.compiler.set_stance("default" if compilation else "force_eager")
        with set_current_vllm_config(config), torch.no_grad(), stance:
            distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
            distributed.ensure_model_parallel_initialized(ranks // stages, stages)
            yield config


def _logits(model, config, tokens):
    with set_forward_context(None, config, num_tokens=len(tokens)):
        return model.compute_logits(model(tokens, torch.arange(len(tokens))))


def _outcome(model, config, tokens):
    methods = {
        name: type(layer.quant_method).__name__
        for name, layer in model.named_modules()
        if getattr(layer, "quant_method", None)
    }
    return SimpleNamespace(logits=_logits(model, config, tokens), log=_log, methods=methods)


def forward(folder, tokens, **options):
    with _configured(folder, **options) as config:
        return _outcome(get_model(vllm_config=config), config, tokens)


def in_two_stages(folder, tokens):
    """The last stage's logits, and each stage's log."""
    with _configured(folder, stages=2) as config:
        model, group = get_model(vllm_config=config), distributed.get_pp_group()
        before = None if group.is_first_rank else IntermediateTensors(group.recv_object(0))
        with set_forward_context(None, config, num_tokens=len(tokens)):
            result = model(tokens, torch.arange(len(tokens)), before)
        if group.is_last_rank:
            return group.send_object((model.compute_logits(result), _log), 0)
        group.send_object(result.tensors, 1)
        logits, last_log = group.recv_object(1)
        return logits, [_log, last_log]


def reloaded(folder, other_folder, tokens, way, **options):
    """The outcome after another checkpoint is loaded, and the parameters that moved meanwhile."""
    with _configured(folder, **options) as config:
        model = get_model(vllm_config=config)
        _logits(model, config, tokens)
        held = {name: each.data for name, each in model.named_parameters()}
        config.model_config.model = str(other_folder)
        weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        if way == "load_weights":
            model.load_weights(weights)
        elif way == "layerwise" or not hasattr(reload, "start_reload"):
            # Uninitialised memory is then NaN, or bytes that stand for it.
            with mock.patch.object(torch, "empty_strided", _poisoned(torch.empty_strided)):
                reload.initialize_layerwise_reload(model)
                model.load_weights(weights)
                reload.finalize_layerwise_reload(model, config.model_config)
        else:
            reload.start_reload(model)
            model.load_weights(weights)
            reload.finish_reload(model, config.model_config, torch.device("cpu"))
        now = dict(model.named_parameters())
        moved = [name for name in held if now[name].data_ptr() != held[name].data_ptr()]
        for name in (each for each in held if each.endswith(".weight_packed")):
            layer = model.get_submodule(name.rpartition(".")[0])
            if layer.weight.data_ptr() != held[name].data_ptr():
                moved.append(name.removesuffix("_packed"))
        return _outcome(model, config, tokens), moved


def dtypes_of_weights(folder):
    """What vLLM's own code finds as the `weight` of the layers that we serve."""
    with _configured(folder) as config:
        modules = get_model(vllm_config=config).named_modules()
        return {layer.weight.dtype for name, layer in modules if name.endswith("_proj")}


def from_cached_weights(folder, tokens):
    """The outcome after the steps that vLLM's weight cache takes on tensors that are loaded."""
    from vllm.model_executor.model_loader import utils

    if not hasattr(utils, "weights_already_processed"):
        return None
    from vllm.preload.protocol import check_ipc_quant_support

    with _configured(folder) as config:
        check_ipc_quant_support(model := get_model(vllm_config=config))
        with utils.weights_already_processed():
            utils.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        return _outcome(model, config, tokens)


def _poisoned(allocate):
    def poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    return poisoned


def compiled(folder, tokens, **options):
    """The outcome under vLLM's compiler, the calls of our ops, and the key of vLLM's cache."""
    compilation = {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []}
    compilation["pass_config"] = {"fuse_act_quant": False}  # it exists only for GPUs
    with _configured(folder, dtype="bfloat16", compilation=compilation, **options) as config:
        stock_key = aot_compile_hash_factors(config)
        model = get_model(vllm_config=config)
        is_keyed_apart = aot_compile_hash_factors(config) != stock_key
        _logits(model, config, torch.cat([tokens, tokens]))  # it compiles for any length
        with torch.profiler.profile() as profile:
            outcome = _outcome(model, config, tokens)
    calls = Counter(each.name for each in profile.events() if each.name.startswith("fp4::"))
    return outcome, calls, is_keyed_apart


def folded(case):
    """The ops of ours that the pass leaves in a small graph, and the error that it brings."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    from torch_fp4.integrations._vllm.fusion import FusionPass

    def layers(x, gain, *weights):
        def linear(x, which):
            return torch.ops.fp4.gemm(x, *weights[2 * which : 2 * which + 2], format="mxfp4")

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
    names = [str(node.target).split(".") for node in graph.graph.nodes]
    error = float((graph(*inputs) - layers(*inputs)).abs().max())
    return [name[1] for name in names if name[0] == "fp4"], error, _log


def with_adapter(folder, adapter, tokens):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

    with _configured(folder, dtype="bfloat16", enable_lora=True) as config:
        model = get_model(vllm_config=config)
        manager = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        model = manager.create_lora_manager(model, config)
        mapping = LoRAMapping((1,) * len(tokens), (1,) * len(tokens), is_prefill=True)
        manager.set_active_adapters({LoRARequest("adapter", 1, str(adapter))}, mapping)
        return _outcome(model, config, tokens)


def benchmark_logits(folder, model, backend, tokens):
    """Of a small model with the engine benchmark's weights."""
    from benchmarks import vllm_engine

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 80, "head_dim": 16}
    if "qwen" in model:
        sizes |= {"num_experts": 8, "moe_intermediate_size": 64}
    vllm_engine.write_config(vllm_engine.Job(model, backend, layers=2), folder, **sizes)
    with _configured(folder, load_format=vllm_engine.register_loader()) as config:
        return _outcome(get_model(vllm_config=config), config, tokens)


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
        with _allowing_no_gate():
            experts = make(2, 2, 64, 32, **options, **gate).routed_experts
    list(experts.load_weights(tensors.items()))
    return experts.forward_modular(*inputs)


def _allowing_no_gate():
    """vLLM allows experts without a gate only on a GPU."""
    gpu = mock.Mock(wraps=vllm.platforms.current_platform, is_cuda_alike=lambda: True)
    return mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform", gpu)


def is_batch_invariant(folder, **options):
    from torch_fp4._native import batch_invariance

    with torch_fp4.batch_invariant(False), _configured(folder, **options) as config:
        get_model(vllm_config=config)
        return batch_invariance.is_enabled()


def stepping_aside(folder, broken=None, has_aiter=False, build=None, **options):
    """Our log, and the layers that vLLM's own config was asked about. It has no kernels here."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.model_loader.utils import initialize_model

    asked = []

    def own_method(_, layer, prefix):
        if isinstance(layer, LinearBase | RoutedExperts):
            asked.append(prefix)
        if isinstance(layer, RoutedExperts):
            raise _Enough
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    with _configured(folder, **options) as config, contextlib.ExitStack() as stack:
        built_in = type(config.quant_config).__bases__[-1]
        stack.enter_context(mock.patch.object(built_in, "get_quant_method", own_method))
        if has_aiter:
            aiter = "vllm._aiter_ops.rocm_aiter_ops.is_fused_moe_enabled"
            stack.enter_context(mock.patch(aiter, return_value=True))
        if broken:
            stack.enter_context(mock.patch.object(built_in, broken, None))
        with contextlib.suppress(_Enough), set_default_torch_dtype(config.model_config.dtype):
            (globals()[build] if build else initialize_model)(config)
    return _log, asked


def ergos_experts(config):
    from vllm.models.ergo.configs import ErgoConfig
    from vllm.models.ergo.nvidia.moe import ErgoMoE

    config.model_config.model_arch_config.architectures = ["ErgoForCausalLM"]
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "shared_intermediate_size": 64}
    with _allowing_no_gate(), mock.patch.object(torch.cuda, "Event"):
        ErgoMoE(config, ErgoConfig(num_experts=8, **sizes), "mlp")


def experts_that_pick_their_method(config):
    from vllm.model_executor.layers.fused_moe import RoutedExperts, layer

    class Picking(RoutedExperts):
        def _get_quant_method(self, *arguments):
            return super()._get_quant_method(*arguments)

    make = getattr(layer, "FusedMoEFactory", None) or layer.FusedMoE
    options = {"quant_config": config.quant_config, "prefix": "mlp.experts"}
    make(2, 2, 64, 32, routed_experts_cls=Picking, **options)


def log_of_refusal(folder):
    try:
        with _configured(folder):
            return None
    except ValueError as error:
        return _log, str(error)


def models_with_an_unknown_hook():
    """The files that set a hook in vLLM's kernels for experts, in a model that we would serve."""
    from torch_fp4.integrations._vllm.experts import _MODELS_WITH_A_HOOK

    root = Path(vllm.__file__).parent
    known = [registry._VLLM_MODELS.get(name, [""])[0] for name in _MODELS_WITH_A_HOOK]
    files = [*root.glob("models/**/*.py"), *root.glob("model_executor/models/**/*.py")]
    hooking = [each for each in files if re.search(rb"post_gemm2_hook = ", each.read_bytes())]

    def is_left(path):
        model = root.joinpath(*path.relative_to(root).parts[:2])
        if model.parent.name != "models":
            model = path
        name = ".".join(model.relative_to(root.parent).parts)
        sources = model.rglob("*.py") if model.is_dir() else [model]
        return name in known or any(b"def _get_quant_method" in x.read_bytes() for x in sources)

    return [str(each) for each in hooking if not is_left(each)]


class _Enough(Exception):
    pass


def registering(environment=(), version=None, missing_module=None, taken=None):
    """Our log, and the module of each config that `register` leaves in vLLM's table."""
    import sys

    from vllm.model_executor.layers import quantization

    from torch_fp4.integrations import _vllm
    from torch_fp4.integrations.vllm import register

    table = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.dict(table, {taken: _Enough} if taken else {}, clear=True))
        patch(mock.patch.dict(os.environ, environment))
        patch(mock.patch.object(vllm, "__version__", version or vllm.__version__))
        if missing_module:
            patch(mock.patch.dict(sys.modules, {missing_module: None}))
            patch(mock.patch.dict(vars(_vllm)))
            sys.modules.pop(f"{_vllm.__name__}.configs", None)
            vars(_vllm).pop("configs", None)
        register()
        register()
        return _log, {name for name in table if table[name] is not _Enough}


def why_not_card(name, major, built_for, mode, dtype):
    from vllm.platforms.interface import DeviceCapability

    from torch_fp4.integrations._vllm import policy

    build = torch_fp4._native.BuildInfo(built_for, "13.0" if built_for else None, "g++")
    gpu = mock.Mock(**{"is_rocm.return_value": False, "get_device_name.return_value": name})
    gpu.get_device_capability.return_value = DeviceCapability(major, 0)
    with (
        mock.patch.object(vllm.platforms, "_current_platform", gpu),
        mock.patch.object(torch_fp4._native, "build_info", return_value=build),
        mock.patch.dict(os.environ, TORCH_FP4_VLLM=mode),
    ):
        return policy.why_not_card(getattr(torch, dtype))


def would_serve(settings):
    """Whether a config of ModelOpt's passes our check of its settings, as vLLM hands them over."""
    from torch_fp4.integrations._vllm import configs

    settings = settings.get("quantization", settings)
    is_mixed = settings["quant_algo"] == "MIXED_PRECISION"
    config = configs.ModelOptMixedConfig if is_mixed else configs.ModelOptConfig
    convention = config.from_config(settings)._convention
    convention.check_supported()
    return True
