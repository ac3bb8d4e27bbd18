"""One rank's process groups and config, and what the plugin logs there."""

import contextlib
import logging
import os
import pickle
from unittest import mock

import torch
import vllm
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names

# A filter, as vLLM removes handlers when it sets logging up.
log = []
logging.getLogger("vllm.torch_fp4").filters = [lambda record: log.append(record.getMessage())]
_place = None


@contextlib.contextmanager
def as_rank(rank, ranks, store):
    global _place
    _place = (rank, ranks, store)
    log.clear()
    # vLLM keeps these by `id`, so a new model could inherit the pipeline stage of a freed one.
    _model_to_pp_missing_layer_names.clear()
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextlib.contextmanager
def configured(folder, dtype="float32", environment=(), compilation=None, stages=1, **options):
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


def allowing_no_gate():
    """vLLM allows experts without a gate only on a GPU."""
    gpu = mock.Mock(wraps=vllm.platforms.current_platform, is_cuda_alike=lambda: True)
    return mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform", gpu)
