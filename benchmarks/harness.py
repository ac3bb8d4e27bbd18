"""What the model benchmarks share: the command line and the report."""

import argparse
import dataclasses
import gc
import json
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.models import SHAPES


def make_parser(
    description: str | None, models: Collection[str] = SHAPES, default: str = "llama-3-8b"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--model", choices=models, default=default)
    parser.add_argument("--json", type=Path, help="write the results, again after every row")
    parser.add_argument("--tiny", action="store_true", help="run a toy model on the CPU")
    return parser


def report(
    arguments: argparse.Namespace,
    variants: Sequence[str],
    measure: Callable[[str, argparse.Namespace], Iterable[Any]],
) -> None:
    """Prints each row, a dataclass, as soon as it is known. A variant may fail alone."""
    if not arguments.tiny and not torch.cuda.is_available():
        raise SystemExit("this needs a GPU; --tiny runs without one")
    setting = {
        "model": arguments.model,
        "device": "cpu" if arguments.tiny else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()), flush=True)
    rows, failed = [], []
    for variant in variants:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            for row in measure(variant, arguments):
                print(row, flush=True)
                rows.append(dataclasses.asdict(row))
                if arguments.json:
                    arguments.json.write_text(json.dumps(setting | {"results": rows}, indent=2))
        except Exception:
            traceback.print_exc()
            failed.append(variant)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")
