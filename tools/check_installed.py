"""Use the installed torch_fp4 as a new user would, with no compiler on PATH and no download.

It runs the quick start, the console command, a transformers `pipeline` and vLLM's entry point, and
stops at the first that fails. It needs the `models` extra.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"torch_fp4: {failure}")


def check_origin() -> None:
    import torch_fp4

    path = Path(torch_fp4.__file__).resolve()
    require(path.parent.parent != ROOT, f"Python found the checkout's {path}, not an installed one")
    require("TORCH_FP4_LIBRARY" not in os.environ, "TORCH_FP4_LIBRARY hides the installed library")


def check_console_command(command: Path) -> None:
    require(command.is_file(), f"the command {command} was not installed")
    require(subprocess.call([command, "info"]) == 0, "`torch-fp4 info` failed")


def check_pipeline(folder: str) -> None:
    """Saves a tiny quantised model. A pipeline on its folder must generate the same tokens."""
    import torch
    import transformers

    import torch_fp4

    importlib.import_module("torch_fp4.integrations.transformers")
    tokenizer = transformers.ByT5Tokenizer()  # which needs no vocabulary file
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch_fp4.quantize_model(model, "nvfp4")
    torch_fp4.save_pretrained(model, folder)

    generate = transformers.pipeline("text-generation", folder, tokenizer=tokenizer)
    is_packed = any(isinstance(each, torch_fp4.nn.Linear) for each in generate.model.modules())
    require(is_packed, "the pipeline's model has no packed layer")
    options = {"max_new_tokens": 8, "do_sample": False}
    (result,) = generate("Four bits", return_tensors=True, **options)
    tokens = list(result["generated_token_ids"])
    prompt = torch.tensor([tokens[:-8]], device=generate.device)
    (expected,) = model.to(generate.device).generate(prompt, **options).tolist()
    require(tokens == expected, f"the pipeline generated {tokens}, and the model {expected}")
    print("The pipeline generated the same tokens as the model that was saved.")


def check_vllm_entry_point() -> None:
    points = importlib.metadata.entry_points(group="vllm.general_plugins", name="torch_fp4")
    require(points, "vLLM's entry point was not installed")
    require(all(callable(point.load()) for point in points), "vLLM's entry point is no function")
    print("vLLM's entry point loads.")


def check_vllm_registers_plugin() -> None:
    require(importlib.util.find_spec("vllm"), "--vllm needs vLLM, which is not installed")
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    owner = get_quantization_config("modelopt_fp4").__module__
    require(owner.startswith("torch_fp4."), f"vLLM left NVFP4 checkpoints to {owner}")
    print("vLLM found the plugin, and gives it NVFP4 checkpoints.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin",
        type=Path,
        default=Path(sys.executable).parent,
        help="the folder of the console command; default: this Python's",
    )
    parser.add_argument("--vllm", action="store_true", help="also have vLLM load the plugin")
    arguments = parser.parse_args()
    programs = arguments.bin.absolute()
    os.environ.update(PATH=str(programs), HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    check_origin()
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    check_console_command(programs / "torch-fp4")
    with tempfile.TemporaryDirectory() as folder:
        check_pipeline(folder)
    check_vllm_entry_point()
    if arguments.vllm:
        check_vllm_registers_plugin()  # last, as importing vLLM changes torch


if __name__ == "__main__":
    main()
