"""Loads and runs whole models."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from precisions import products_of
from vllm import distributed
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.sequence import IntermediateTensors

import torch_fp4
from vllm_on_cpu.rank import configured, log


def _logits(model, config, tokens):
    with set_forward_context(None, config, num_tokens=len(tokens)):
        return model.compute_logits(model(tokens, torch.arange(len(tokens))))


def outcome(model, config, tokens):
    methods = {
        name: type(layer.quant_method).__name__
        for name, layer in model.named_modules()
        if getattr(layer, "quant_method", None)
    }
    return SimpleNamespace(logits=_logits(model, config, tokens), log=log, methods=methods)


def forward(folder, tokens, **options):
    with configured(folder, **options) as config:
        return outcome(get_model(vllm_config=config), config, tokens)


def in_two_stages(folder, tokens):
    """The last stage's logits, and each stage's log."""
    with configured(folder, stages=2) as config:
        model, group = get_model(vllm_config=config), distributed.get_pp_group()
        before = None if group.is_first_rank else IntermediateTensors(group.recv_object(0))
        with set_forward_context(None, config, num_tokens=len(tokens)):
            result = model(tokens, torch.arange(len(tokens)), before)
        if group.is_last_rank:
            return group.send_object((model.compute_logits(result), log), 0)
        group.send_object(result.tensors, 1)
        logits, last_log = group.recv_object(1)
        return logits, [log, last_log]


def reloaded(folder, other_folder, tokens, way, **options):
    """The outcome after another checkpoint is loaded, and the parameters that moved meanwhile."""
    with configured(folder, **options) as config:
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
        return outcome(model, config, tokens), moved


def dtypes_of_weights(folder):
    """What vLLM's own code finds as the `weight` of the layers that we serve."""
    with configured(folder) as config:
        modules = get_model(vllm_config=config).named_modules()
        return {layer.weight.dtype for name, layer in modules if name.endswith("_proj")}


def from_cached_weights(folder, tokens):
    """The outcome after the steps that vLLM's weight cache takes on tensors that are loaded."""
    from vllm.model_executor.model_loader import utils

    if not hasattr(utils, "weights_already_processed"):
        return None
    from vllm.preload.protocol import check_ipc_quant_support

    with configured(folder) as config:
        check_ipc_quant_support(model := get_model(vllm_config=config))
        with utils.weights_already_processed():
            utils.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        return outcome(model, config, tokens)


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
    with configured(folder, dtype="bfloat16", compilation=compilation, **options) as config:
        stock_key = aot_compile_hash_factors(config)
        model = get_model(vllm_config=config)
        is_keyed_apart = aot_compile_hash_factors(config) != stock_key
        _logits(model, config, torch.cat([tokens, tokens]))  # it compiles for any length
        with torch.profiler.profile() as profile:
            result = outcome(model, config, tokens)
    calls = Counter(each.name for each in profile.events() if each.name.startswith("fp4::"))
    return result, calls, is_keyed_apart


def precisions(folder, tokens, **options):
    """Each op with its precision, what the plugin logged, and the key of vLLM's cache."""
    with configured(folder, **options) as config:
        key, model = aot_compile_hash_factors(config), get_model(vllm_config=config)
        return products_of(_logits, model, config, tokens), log, key


def with_adapter(folder, adapter, tokens):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

    with configured(folder, dtype="bfloat16", enable_lora=True) as config:
        model = get_model(vllm_config=config)
        manager = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        model = manager.create_lora_manager(model, config)
        mapping = LoRAMapping((1,) * len(tokens), (1,) * len(tokens), is_prefill=True)
        manager.set_active_adapters({LoRARequest("adapter", 1, str(adapter))}, mapping)
        return outcome(model, config, tokens)


def benchmark_logits(folder, model, backend, tokens):
    """Of a small model with the engine benchmark's weights."""
    from benchmarks import vllm_engine

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 80, "head_dim": 16}
    if "qwen" in model:
        sizes |= {"num_experts": 8, "moe_intermediate_size": 64}
    vllm_engine.write_config(vllm_engine.Job(model, backend, layers=2), folder, **sizes)
    with configured(folder, load_format=vllm_engine.register_loader()) as config:
        return outcome(get_model(vllm_config=config), config, tokens)


def is_batch_invariant(folder, **options):
    from torch_fp4._native import batch_invariance

    with torch_fp4.batch_invariant(False), configured(folder, **options) as config:
        get_model(vllm_config=config)
        return batch_invariance.is_enabled()
