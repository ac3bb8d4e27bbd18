"""TRL's trainers, on a checkpoint whose head is packed and was loaded before TRL was imported."""

import importlib.util
import re
import sys

import pytest
import torch
from exporters import compressed_tensors, export
from tiny_adapters import peft
from tiny_models import qwen3_moe, save_tokenizer

import torch_fp4

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is not installed")


@pytest.fixture(autouse=True)
def _trl_is_imported_late_and_offline(monkeypatch):
    """Once it is imported, the loader leaves heads in float, which other tests do not expect."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("CI", "1")
    yield
    for name in [each for each in sys.modules if each.partition(".")[0] == "trl"]:
        del sys.modules[name]


def texts():
    yield from [{"text": "w4 w5 w6 w7"}, {"text": "w9 w8 w7"}] * 4


@pytest.mark.filterwarnings("ignore")
def test_sft_gives_the_twins_losses(tmp_path, caplog):
    layers = re.compile(r".*(head|proj)\.weight")
    twin = export(qwen3_moe(), tmp_path, compressed_tensors, "nvfp4", layers=layers)
    packed, tokenizer = torch_fp4.from_pretrained(tmp_path), save_tokenizer(tmp_path)
    tokenizer.eos_token = "end"
    assert isinstance(packed.lm_head, torch_fp4.nn.Linear)
    import datasets
    import trl

    def losses(model):
        torch.manual_seed(0)
        settings = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "report_to": []}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path / "run", use_cpu=True, bf16=False, **settings),
            train_dataset=datasets.IterableDataset.from_generator(texts),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
        return trainer.model, [each["loss"] for each in trainer.state.log_history if "loss" in each]

    (model, actual), (_, expected) = losses(packed), losses(twin)
    assert "Expanded to float (TRL's trainers read its weight directly): lm_head" in caplog.text
    assert not packed.lm_head.weight.requires_grad
    assert actual == pytest.approx(expected, rel=1e-2)
    assert actual[-1] < actual[0]
    torch_fp4.merge_adapter(model).save_pretrained(tmp_path / "merged")
    assert (
        torch_fp4.from_pretrained(tmp_path / "merged").model.layers[0].mlp.experts.format == "nvfp4"
    )
