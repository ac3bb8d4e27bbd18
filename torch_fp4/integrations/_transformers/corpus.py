"""A user's file of plain text or JSON Lines, as sequences of token ids."""

import io
import json
import os
import random
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
from torch import Tensor

_MAX_BYTES = 256 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A long text is tokenised in passages, of which a varied few are used.
_PASSAGE_CHARACTERS = 2048
# Joining files that begin with a byte-order mark leaves one between their records.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_RECORD = 'a string, or an object with "text", "messages", or "prompt" and "completion"'

_Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: list[str | _Chat]

    @classmethod
    def read(cls, name: str) -> "Corpus":
        text = _text_of(name)
        first_line = text.lstrip().partition("\n")[0]
        is_json = name.lower().endswith(_JSON_SUFFIXES) or _is_json_object(first_line)
        if is_json or first_line.startswith(("{", "[", '"')):
            try:
                return cls(name, [_document(*each) for each in _records(text, name)])
            except ValueError:
                if is_json:
                    raise
        return cls(name, [text])

    def sequences(
        self, tokenizer: Any, length: int, least: int, most: int, seed: int | None = None
    ) -> list[Tensor]:
        """About `most` tokens, from the start or, with a seed, from passages picked at random.

        Each has `length` tokens, but for the last of a file that has fewer than `most`.
        """
        passages = [each for document in self.documents for each in _passages(document)]
        if seed is not None:
            random.Random(seed).shuffle(passages)
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        opening = [start] if tokenizer("a")["input_ids"][:1] == [start] else []
        step = length - len(opening)
        wanted = -(-most // length) * step
        tokens: list[int] = []
        for passage, is_last in passages:
            ids = self._token_ids(tokenizer, passage)
            tokens += ids[1:] if ids[:1] == opening else ids
            if is_last and end is not None:
                tokens.append(end)
            if len(tokens) >= max(wanted, least):
                break
        if len(tokens) < least:
            raise ValueError(
                f"{self.name} has {len(tokens)} tokens, and at least {least} are needed"
            )
        starts = range(0, min(len(tokens), wanted), step)
        return [torch.tensor(opening + tokens[each : each + step]) for each in starts]

    def _token_ids(self, tokenizer: Any, passage: str | _Chat) -> list[int]:
        if not isinstance(passage, str):
            if not tokenizer.chat_template:
                raise ValueError(f"{self.name} has messages, but the model has no chat template")
            try:
                passage = _normalized(tokenizer.apply_chat_template(passage, tokenize=False))
            except (jinja2.TemplateError, TypeError) as error:
                raise ValueError(
                    f"the model's chat template refuses messages in {self.name}: {error}"
                ) from error
        return list(tokenizer(str(passage), add_special_tokens=False, verbose=False)["input_ids"])


def _text_of(name: str) -> str:
    with open(os.path.expanduser(name), "rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{name} is over the limit of {_MAX_BYTES} bytes; give a part of it")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} of {name} is not UTF-8; save the file as uncompressed UTF-8 text"
        ) from None
    return io.StringIO(text, newline=None).read()


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _records(text: str, name: str) -> Iterator[tuple[Any, str]]:
    """Each with its place. A record may take several lines, as jq writes them."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (end := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, end), end
        where = f"{'the array on ' if text[start] == '[' else ''}line {line} of {name}"
        try:
            value, end = decoder.raw_decode(text, start)
            json.dumps(value, ensure_ascii=False).encode()  # refuses half of a surrogate pair
        except (ValueError, RecursionError) as error:
            found = text[start : start + 40].partition("\n")[0]
            raise ValueError(f"{where} is not valid JSON, got {found!r}: {error}") from None
        if isinstance(value, list):
            for n, each in enumerate(value, 1):
                yield each, f"record {n} of {where}"
        else:
            yield value, where


def _document(record: Any, where: str) -> str | _Chat:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(chat)} if _is_chat(chat):
            return chat
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case {"prompt": list(prompt), "completion": list(answer)} if _is_chat(prompt + answer):
            return prompt + answer
    raise ValueError(f"{where} must be {_RECORD}, got {json.dumps(record)[:60]}")


def _is_chat(messages: list[Any]) -> bool:
    return bool(messages) and all(isinstance(each, dict) and "role" in each for each in messages)


def _normalized(text: str) -> str:
    """Editors and word processors change these unasked."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _passages(document: str | _Chat) -> Iterator[tuple[str | _Chat, bool]]:
    """Each with whether an end-of-text token follows. A chat's template writes its own."""
    if not isinstance(document, str):
        yield document, False
        return
    lines = _normalized(document).split("\n")
    text, start = "\n".join(line.rstrip() for line in lines).strip(), 0
    while start < len(text):
        end = start + _PASSAGE_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end], end >= len(text)
        start = end
