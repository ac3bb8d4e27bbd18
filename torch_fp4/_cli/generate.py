"""Answer a prompt with a model, and say how fast it ran."""

import argparse

from torch_fp4._cli import answering, models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    answering.add_arguments(parser, max_new_tokens=128)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, without the chat template"
    )


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    from torch_fp4.integrations._transformers import text

    folder, tokenizer = answering.open_model(arguments)
    prompt = text.encode(tokenizer, arguments.prompt, as_chat=not arguments.raw)
    speaker = answering.load_speaker(arguments, folder, tokenizer, {"do_sample": False})
    answering.report(prompt, speaker.answer("PROMPT", prompt, arguments.max_new_tokens).arrivals)
    return 0
