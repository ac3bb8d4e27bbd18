"""From a prompt to printed text, for the `generate` command."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from torch_fp4._checkpoints.folder import CONFIG, Folder
from torch_fp4.integrations._transformers.architecture import read_architecture


def load_tokenizer(folder: Folder, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    _, config = read_architecture(folder, folder.read_json(CONFIG), trust_remote_code)
    # transformers fails on a byte-order mark, which the copies have lost.
    with tempfile.TemporaryDirectory() as scratch:
        if not folder.copy_tokenizer(Path(scratch), with_code=trust_remote_code):
            raise FileNotFoundError(f"{folder.name} has no tokenizer files")
        try:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                scratch, config=config, trust_remote_code=trust_remote_code
            )
            tokenizer("a")  # some bad settings show only in use
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise ValueError(f"the tokenizer of {folder.name} cannot be loaded: {error}") from error
    return tokenizer


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str, *, as_chat: bool) -> Tensor:
    if not prompt:
        raise ValueError("PROMPT must not be empty")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"PROMPT must be UTF-8, but character {error.start + 1} is not") from None
    encoded: Any
    if as_chat and tokenizer.chat_template:
        turn = {"role": "user", "content": prompt}
        encoded = tokenizer.apply_chat_template([turn], add_generation_prompt=True)
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise ValueError(f"PROMPT must hold at least one token, got {prompt!r}")
    return torch.tensor([encoded["input_ids"]])


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)


def print_continuation(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Tensor, max_new_tokens: int
) -> list[float]:
    """Decodes greedily, and returns the time at which each token arrived."""
    if not model.can_generate():
        raise ValueError(f"a {type(model).__name__} does not generate text")
    length = prompt.shape[1]
    if context := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        if length >= context:
            raise ValueError(f"PROMPT has {length} tokens, and the model's context holds {context}")
        max_new_tokens = min(max_new_tokens, context - length)

    streamer, prompt = _TimedStreamer(tokenizer), prompt.to(model.device)
    with torch.inference_mode():
        model.generate(  # type: ignore[operator]
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=streamer,
        )
    return streamer.arrivals
