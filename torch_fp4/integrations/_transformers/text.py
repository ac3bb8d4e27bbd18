"""From a prompt to printed text, for the `generate` and `chat` commands."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from torch_fp4._checkpoints.folder import Folder
from torch_fp4.integrations._transformers.architecture import read_architecture
from torch_fp4.integrations._transformers.generation.coverage import is_plain_cache


def load_tokenizer(folder: Folder, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    _, config, _ = read_architecture(folder, trust_remote_code)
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


def load_adapter(model: PreTrainedModel, folder_or_hub_id: str) -> Any:
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(model, folder_or_hub_id, torch_device=str(model.device))
    except Exception as error:  # each of its file readers has errors of its own
        cause = " ".join(str(error).splitlines()[:2])  # a wrong shape is listed for every layer
        raise ValueError(f"the adapter {folder_or_hub_id} cannot be loaded: {cause}") from error


def check_text(name: str, text: str) -> None:
    if not text:
        raise ValueError(f"{name} must not be empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be UTF-8, but character {error.start + 1} is not") from None


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str, *, as_chat: bool) -> list[int]:
    check_text("PROMPT", prompt)
    if as_chat and tokenizer.chat_template:
        tokens = encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    else:
        tokens = tokenizer(prompt)["input_ids"]
    if not tokens:
        raise ValueError(f"PROMPT must hold at least one token, got {prompt!r}")
    return tokens


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> list[int]:
    try:
        encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise ValueError(f"the model's chat template refuses the messages: {error}") from error
    return list(encoded["input_ids"])


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)


class Answer(NamedTuple):
    text: str
    arrivals: list[float]  # for each token, the seconds since the question


class Speaker:
    """Prints a model's answers as they come. A prompt that extends the last reuses its cache."""

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
    ) -> None:
        if not model.can_generate():
            raise ValueError(f"a {type(model).__name__} does not generate text")
        self._model, self._tokenizer, self._options = model, tokenizer, options
        self._cached_tokens: list[int] = []
        self._cache: dict[str, Any] = {}  # under the name that this transformers gives it

    def answer(self, name: str, prompt: list[int], max_new_tokens: int) -> Answer:
        """`name` is what to call the prompt if it is too long."""
        config, length = self._model.config.get_text_config(), len(prompt)
        if context := getattr(config, "max_position_embeddings", None):
            if length >= context:
                raise ValueError(
                    f"{name} has {length} tokens, and the model's context holds {context}"
                )
            max_new_tokens = min(max_new_tokens, context - length)
        # A template may rewrite earlier turns, and an answer's text may have other tokens.
        if prompt[:-1][: len(self._cached_tokens)] != self._cached_tokens:
            self._cache = {}

        start, streamer = time.perf_counter(), _TimedStreamer(self._tokenizer)
        input_ids = torch.tensor([prompt], device=self._model.device)
        result = self._model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            streamer=streamer,
            cache_implementation=None,
            return_dict_in_generate=True,
            **self._options,
            **self._cache,
        )
        tokens = result.sequences[0].tolist()
        self._cached_tokens = tokens[:-1]
        self._cache = {key: value for key, value in result.items() if is_plain_cache(value)}
        text = self._tokenizer.decode(tokens[length:], skip_special_tokens=True)
        return Answer(str(text), [arrival - start for arrival in streamer.arrivals])
