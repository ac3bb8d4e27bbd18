"""Greedy decoding and sampling, with the results of transformers' own loop.

The next step is launched before the host learns whether it is needed, so the GPU never waits for
the host. Only that step runs ahead: processors, criteria and the streamer see each token once.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from torch_fp4.integrations._transformers.generation.decoder import Decoder
from torch_fp4.integrations._transformers.generation.graphs import turn_on
from torch_fp4.integrations._transformers.generation.norms import with_fused_norms

# cuDNN's attention, which torch prefers on some cards, compiles a kernel for every new length.
_PREFILL_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def decode(
    model: Any,
    input_ids: Any,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    streamer: BaseStreamer | None,
    **model_kwargs: Any,
) -> Any:
    config: Any = generation_config
    cache_name = "cache" if "cache" in model_kwargs else "past_key_values"  # by the version
    if not isinstance(model_kwargs[cache_name], DynamicCache):  # asked for by name, so still empty
        model_kwargs[cache_name] = DynamicCache(config=model.config)
    cache = model_kwargs[cache_name]
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    max_length = stopping_criteria.max_length or math.inf
    is_finished = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
    mailbox = _Mailbox(input_ids)
    mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]

    with turn_on(model.device) as record, Decoder(model, cache, mask, positions, record) as decoder:
        with sdpa_kernel(_PREFILL_ATTENTION):
            logits = with_fused_norms(model)._prefill(input_ids, config, model_kwargs).logits[:, -1]
        while True:
            logits = logits.to(input_ids.device, torch.float32)
            processed = logits_processor(input_ids, logits)
            scores = None if scores is None else (*scores, processed)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = _choose(processed, config.do_sample)
            if pads_finished:
                tokens = torch.where(is_finished, config._pad_token_tensor, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            is_finished = is_finished | stopping_criteria(input_ids, scores)

            mailbox.send(tokens, is_finished)
            if (steps_left := max_length - input_ids.shape[1]) > 0:
                logits = decoder.start_step(tokens, steps_left)
            tokens, all_finished = mailbox.receive()
            if streamer is not None:
                streamer.put(tokens)
            if all_finished:
                break
            decoder.keep_step()

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    return GenerateDecoderOnlyOutput(input_ids, scores, all_logits, **{cache_name: cache})


def _choose(scores: Tensor, samples: bool) -> Tensor:
    if samples:
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)
    # In two stages, as torch's argmax gives a whole row to one multiprocessor.
    width = math.gcd(scores.shape[1], 256)
    best, columns = scores.unflatten(1, (-1, width)).max(2)
    row = best.argmax(1, keepdim=True)
    return torch.add(columns.gather(1, row), row, alpha=width).squeeze(1)


class _Mailbox:
    """Brings a step's outcome to the host, without waiting for work that is launched later."""

    def __init__(self, input_ids: Tensor) -> None:
        batch, is_cuda = len(input_ids), input_ids.is_cuda
        self._tokens = torch.empty(batch, dtype=torch.long, device="cpu", pin_memory=is_cuda)
        self._is_finished = torch.empty(batch, dtype=torch.bool, device="cpu", pin_memory=is_cuda)
        self._arrival = torch.cuda.Event() if is_cuda else None

    def send(self, tokens: Tensor, is_finished: Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        self._is_finished.copy_(is_finished, non_blocking=True)
        if self._arrival is not None:
            self._arrival.record(torch.cuda.current_stream(tokens.device))

    def receive(self) -> tuple[Tensor, bool]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tokens.clone(), bool(self._is_finished.all())
