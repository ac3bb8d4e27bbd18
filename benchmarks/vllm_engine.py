"""One engine of `benchmarks.vllm_speed`, in a process of its own."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import vllm_backends
from benchmarks.models import SHAPES
from benchmarks.vllm_backends import Matrix

BATCHES, PREFILL_TOKENS = (1, 16, 64), 2048
_PROMPT_TOKENS, _NEW_TOKENS, _WINDOW_STEPS, _PREFILLS = 32, 161, 32, 5
_CHECKED_STEPS, _CHECKED_LOGITS = 3, 256
_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
# With more, attention makes all tokens alike within a few layers, and they pick the same experts.
_ATTENTION_GAIN = 0.25


@dataclass(frozen=True)
class Job:
    model: str
    backend: str
    layers: int | None = None
    attention_backend: str | None = None
    fewer_humming_kernels: bool = False


def write_config(job: Job, folder: Path, **sizes: int) -> Any:
    from transformers import AutoConfig

    shape: dict[str, Any] = SHAPES[job.model] | {
        "max_position_embeddings": 4096,
        "dtype": "bfloat16",
    }
    shape["architectures"] = [_ARCHITECTURES[shape["model_type"]]]
    shape["num_hidden_layers"] = job.layers or shape["num_hidden_layers"]
    if "num_experts" in shape:
        shape |= {"num_experts_per_tok": 8, "norm_topk_prob": True}
    if job.backend != "bf16":
        shape["quantization_config"] = vllm_backends.nvfp4_settings()
    shape.update(sizes)
    config = AutoConfig.for_model(**shape)
    config.save_pretrained(folder)
    return config


def random_weights(config: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors. A float one gets the values that the codes stand for."""
    hidden, experts = config.hidden_size, getattr(config, "num_experts", 0)
    queries, keys = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )

    def normal(name: str, *shape: int, mean: float = 0, std: float) -> tuple[str, Tensor]:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        generator = vllm_backends.generator_for(name, device)
        return f"{name}.weight", tensor.normal_(mean, std, generator=generator)

    yield normal("lm_head", config.vocab_size, hidden, std=hidden**-0.5)
    yield normal("model.embed_tokens", config.vocab_size, hidden, std=1)
    yield normal("model.norm", hidden, mean=1, std=0.1)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        rows = {"q": queries, "k": keys, "v": keys}
        matrices = [Matrix(f"{layer}.self_attn.{name}_proj", n, hidden) for name, n in rows.items()]
        matrices.append(Matrix(f"{layer}.self_attn.o_proj", hidden, queries, gain=_ATTENTION_GAIN))
        if experts:
            norms |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}
            yield normal(f"{layer}.mlp.gate", experts, hidden, std=hidden**-0.5)
        mlps = [f"mlp.experts.{each}" for each in range(experts)] or ["mlp"]
        width = config.moe_intermediate_size if experts else config.intermediate_size
        for mlp in mlps:
            matrices += vllm_backends.projections(f"{layer}.{mlp}.", hidden, width)
        for name, size in norms.items():
            yield normal(f"{layer}.{name}", size, mean=1, std=0.1)
        for matrix in matrices:
            if hasattr(config, "quantization_config"):
                yield from matrix.stored(device)
            else:
                yield f"{matrix.name}.weight", matrix.values(device).bfloat16()


def register_loader() -> str:
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class RandomLoader(BaseModelLoader):  # type: ignore[misc]
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: Any, model_config: Any) -> None:
            device = next(model.parameters()).device
            model.load_weights(random_weights(model_config.hf_config, device))

    register_model_loader("random")(RandomLoader)
    return "random"


class Engine:
    """vLLM's defaults, with graphs for the timed batches only and a cache that just holds them."""

    def __init__(self, job: Job, folder: Path) -> None:
        from vllm import LLM

        config = write_config(job, folder)
        if job.backend == "humming" and job.fewer_humming_kernels:
            top_k = getattr(config, "num_experts_per_tok", 1)
            vllm_backends.compile_fewer_humming_kernels([*BATCHES, PREFILL_TOKENS], top_k)
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        cached_tokens = max(BATCHES) * (_PROMPT_TOKENS + _NEW_TOKENS + 32)
        self._vocabulary = config.vocab_size
        self._llm = LLM(
            str(folder),
            load_format=register_loader(),
            skip_tokenizer_init=True,
            attention_backend=job.attention_backend,
            max_model_len=PREFILL_TOKENS + 256,
            max_num_batched_tokens=PREFILL_TOKENS + 256,
            max_num_seqs=max(BATCHES),
            kv_cache_memory_bytes=cached_tokens * token_bytes,
            gpu_memory_utilization=0.02,  # only what must be free, once the cache has a size
            enable_prefix_caching=False,
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            **vllm_backends.kernel_options(job.backend),
        )
        self._head = self._llm.apply_model(lambda model: model.logits_processor)[0]

    def _generate(self, batch: int, length: int, steps: int, on_step: Any = None) -> None:
        from vllm import SamplingParams

        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._vocabulary, (batch, length), generator=seeded).tolist()
        greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        with self._head.register_forward_hook(lambda _, __, logits: on_step and on_step(logits)):
            prompts = [{"prompt_token_ids": each} for each in tokens]
            self._llm.generate(prompts, greedy, use_tqdm=False)

    def logits(self, batch: int, length: int, steps: int) -> Tensor:
        """Of a few steps. Their tokens are forced, so that every engine has the same text."""
        seen: list[Tensor] = []

        def record(logits: Tensor) -> None:
            seen.append(logits[:, :_CHECKED_LOGITS].to("cpu", torch.float64))
            logits.diagonal(len(seen)).fill_(1e4)

        self._generate(batch, length, steps, record)
        return torch.cat(seen[:steps])

    def tokens_per_second(self, batch: int) -> float:
        times: list[float] = []
        self._generate(
            batch, _PROMPT_TOKENS, _NEW_TOKENS, lambda _: times.append(time.perf_counter())
        )
        # The first window has the prompts in it, and the host is still running ahead.
        marks = times[_WINDOW_STEPS:_NEW_TOKENS:_WINDOW_STEPS]
        seconds = statistics.median(end - start for start, end in itertools.pairwise(marks))
        return batch * _WINDOW_STEPS / seconds

    def prefill_ms(self) -> float:
        def once() -> float:
            start = time.perf_counter()
            self._generate(1, PREFILL_TOKENS, 1)
            return 1e3 * (time.perf_counter() - start)

        return statistics.median(once() for _ in range(_PREFILLS))


def serve(job: Job, parent: Connection) -> None:
    """Starts and says so, then waits for its turn on the GPU."""
    start = time.perf_counter()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the loader and the hook are in this one
    vllm_backends.load_plugin()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(job, Path(folder))
        logits = [engine.logits(batch, _PROMPT_TOKENS, _CHECKED_STEPS) for batch in BATCHES]
        logits.append(engine.logits(1, PREFILL_TOKENS, 1))
        parent.send((time.perf_counter() - start, [each.numpy() for each in logits]))
        parent.recv()
        rates = [engine.tokens_per_second(batch) for batch in BATCHES]
        parent.send((rates, engine.prefill_ms(), torch.cuda.max_memory_allocated() / 1e9))
