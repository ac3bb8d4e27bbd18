"""Talk with a model: each line of input is a message, and its answer is printed as it comes."""

import argparse
import sys
from collections.abc import Iterator

from torch_fp4._cli import answering, models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    answering.add_arguments(parser, max_new_tokens=2048)
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.strip():
            yield line


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    from torch_fp4.integrations._transformers import text

    folder, tokenizer = answering.open_model(arguments)
    if not tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template; `generate` continues a text")
    messages = []
    if arguments.system is not None:
        text.check_text("--system", arguments.system)
        messages.append({"role": "system", "content": arguments.system})
    speaker = answering.load_speaker(arguments, folder, tokenizer, {})

    for line in _lines():
        text.check_text("a message", line)
        messages.append({"role": "user", "content": line})
        prompt = text.encode_chat(tokenizer, messages)
        answer = speaker.answer("the conversation", prompt, arguments.max_new_tokens)
        messages.append({"role": "assistant", "content": answer.text})
        answering.report(prompt, answer.arrivals)
    return 0
