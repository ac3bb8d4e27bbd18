"""vLLM's official wheel, without a GPU and without its compiled code.

vLLM builds, splits, loads, compiles and runs the model. There is no engine, and plain torch stands
in for attention and the router's top k. Importing this package puts those stand-ins in place, so do
it in a process of its own.
"""

# ruff: noqa: E402
import atexit
import os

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
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl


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
