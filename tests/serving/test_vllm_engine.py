"""The real engine on a GPU, compiled and with CUDA graphs, against `from_pretrained`."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch
from tiny_models import save_tokenizer
from vllm_checkpoints import TOKENS, errors, expected_logits, write, write_pair

pytestmark = pytest.mark.cuda

VOCABULARY, STEPS, ROUNDED = 80, 8, 0.05
OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}
SIZES = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}

# It answers alone and in a batch, loads other weights under its graphs, and answers again.
PROGRAM = """
import json, sys
from vllm import LLM, SamplingParams

old, new, options, prompt, steps, result = json.loads(sys.argv[1])
llm = LLM(old, **options)
greedy = {"temperature": 0, "max_tokens": steps, "ignore_eos": True, "detokenize": False}
sampling = SamplingParams(logprobs=options["max_logprobs"], **greedy)

def answer(batch):
    prompts = [{"prompt_token_ids": prompt[start:]} for start in range(batch)]
    output = llm.generate(prompts, sampling)[0].outputs[0]
    logprobs = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
    return list(output.token_ids), logprobs

answers = [answer(1), answer(4)]
llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
json.dump([*answers, answer(1)], open(result, "w"))
"""


def assert_close(folder, tokens, logprobs):
    """The engine's own tokens are fed to the reference, so a near tie does no harm."""
    text = torch.cat([TOKENS, torch.tensor(tokens[:-1])])
    expected = expected_logits(folder, text)[len(TOKENS) - 1 :]
    assert errors(torch.tensor(logprobs), expected).median() < ROUNDED


@pytest.mark.parametrize(
    ("checkpoint", "is_batch_invariant"),
    [(("qwen3_moe", "modelopt", "nvfp4"), True), (("gpt_oss", "gpt_oss", "mxfp4"), False)],
    ids=["qwen3_moe-batch_invariant", "gpt_oss"],
)
def test_generating_and_reloading(vllm_environment, tmp_path, checkpoint, is_batch_invariant):
    old, new = write_pair(tmp_path, *checkpoint, **SIZES)
    job = [str(old), str(new), OPTIONS, TOKENS.tolist(), STEPS, str(tmp_path / "result")]
    environment = os.environ | vllm_environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment["VLLM_BATCH_INVARIANT"] = str(int(is_batch_invariant))
    command = [sys.executable, "-c", PROGRAM, json.dumps(job)]
    subprocess.run(command, env=environment, check=True, timeout=900)

    alone, in_a_batch, reloaded = json.loads((tmp_path / "result").read_text())
    assert_close(old, *alone)
    assert_close(old, *in_a_batch)
    assert_close(new, *reloaded)
    if is_batch_invariant:
        assert alone == in_a_batch


def test_vllm_serve(vllm_environment, tmp_path):
    folder = write(tmp_path / "model", "llama", "modelopt", "nvfp4", **SIZES)
    save_tokenizer(folder)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += [
        f"--{name}={value}" for name, value in OPTIONS.items() if not isinstance(value, bool)
    ]
    body = {"prompt": TOKENS.tolist(), "max_tokens": STEPS, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": VOCABULARY, "return_tokens_as_token_ids": True}

    log, environment = tmp_path / "log", os.environ | vllm_environment
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server,
    ):
        try:
            reply = post_once_up(server, f"http://127.0.0.1:{port}/v1/completions", body)
        finally:
            server.terminate()
            print(log.read_text())

    assert log.read_text().count("torch_fp4 serves 8 NVFP4 linear layers") == 1
    steps = reply["choices"][0]["logprobs"]
    logprobs = [
        [step[f"token_id:{each}"] for each in range(VOCABULARY)] for step in steps["top_logprobs"]
    ]
    assert_close(
        folder, [int(each.removeprefix("token_id:")) for each in steps["tokens"]], logprobs
    )


def post_once_up(server, url, body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 900
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return json.load(without_proxy.open(request, timeout=900))
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.5)
    pytest.fail("the server did not come up")
