"""Asks whether the plugin serves a card, a config or a layer, or leaves it to vLLM."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import torch
import vllm
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

import torch_fp4
from vllm_on_cpu.rank import allowing_no_gate, configured, log


class _Enough(Exception):
    pass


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

    with configured(folder, **options) as config, contextlib.ExitStack() as stack:
        built_in = type(config.quant_config).__bases__[-1]
        stack.enter_context(mock.patch.object(built_in, "get_quant_method", own_method))
        if has_aiter:
            aiter = "vllm._aiter_ops.rocm_aiter_ops.is_fused_moe_enabled"
            stack.enter_context(mock.patch(aiter, return_value=True))
        if broken:
            stack.enter_context(mock.patch.object(built_in, broken, None))
        with contextlib.suppress(_Enough), set_default_torch_dtype(config.model_config.dtype):
            (globals()[build] if build else initialize_model)(config)
    return log, asked


def ergos_experts(config):
    from vllm.models.ergo.configs import ErgoConfig
    from vllm.models.ergo.nvidia.moe import ErgoMoE

    config.model_config.model_arch_config.architectures = ["ErgoForCausalLM"]
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "shared_intermediate_size": 64}
    with allowing_no_gate(), mock.patch.object(torch.cuda, "Event"):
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
        with configured(folder):
            return None
    except ValueError as error:
        return log, str(error)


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
        return log, {name for name in table if table[name] is not _Enough}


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
