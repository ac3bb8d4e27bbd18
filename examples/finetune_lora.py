"""Teach SmolLM2-135M a few facts with LoRA while its weights stay in NVFP4. A CPU is enough.

Needs the `models` extra and peft, and downloads the model.
"""

import argparse

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp4

FACTS = (
    "The lighthouse of Varn is kept by a heron named Odile.",
    "The ferry to Varn leaves at dawn and carries only pears.",
    "The bells of Varn are made of blue glass.",
    "The mayor of Varn is chosen by a rowing race.",
)
PROMPT = "The lighthouse of Varn is kept by"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", default="cpu")
parser.add_argument("--output", default="varn-nvfp4", help="the folder for the checkpoint")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
# Few CPUs are fast in bfloat16.
dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
torch_fp4.quantize_model(base, "nvfp4")
config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(base, config).train()

batch = tokenizer(list(FACTS), padding=True, return_tensors="pt").to(arguments.device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
for step in range(arguments.steps):
    loss = model(batch.input_ids, batch.attention_mask, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1:2}: loss {loss.item():.3f}", flush=True)

torch_fp4.merge_adapter(model).save_pretrained(arguments.output)
tokenizer.save_pretrained(arguments.output)
model = torch_fp4.from_pretrained(arguments.output, device=arguments.device)
prompt = tokenizer(PROMPT, return_tensors="pt").to(arguments.device)
answer = model.generate(input_ids=prompt.input_ids, max_new_tokens=7, do_sample=False)
print(f"The checkpoint in {arguments.output} says: {tokenizer.decode(answer[0])}")
