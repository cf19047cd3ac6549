"""Fine-tune a LoRA with transformers' Trainer on a model held in a third of its size.

    python examples/finetune_lora.py
    torchrun --standalone --nproc-per-node 2 examples/finetune_lora.py

The one line that differs from an ordinary script is `noria.load`. Needs peft and accelerate.
"""

from __future__ import annotations

import argparse

import peft
import torch
import transformers

import noria

TEXT = """\
A noria is a wheel that lifts water from a river.
The current turns the wheel, so a noria needs no engine.
Buckets on the rim of a noria fill at the bottom and empty at the top.
An aqueduct carries the water from the noria to the fields.
A noria never holds the whole river, only a few buckets of it.
Each bucket of a noria arrives just as the last one leaves.
A taller noria lifts the water higher, and turns more slowly.
The builders of a noria made its wheel of wood and its piers of stone.
"""


def a_third_of(name: str) -> int:
    """A third of the model's size in float32, from its config alone."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters() * 4 // 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--output", default="lora-output", help="where the adapter is saved")
    options = parser.parse_args()

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.accelerator.is_available(),  # under torchrun, this picks gloo
        ddp_find_unused_parameters=False,
    )
    tier = "ram" if arguments.device.type == "cpu" else "vram"
    budget = {tier: a_third_of(options.model)}
    base = noria.load(options.model, device=arguments.device, dtype=torch.float32, **budget)

    adapters = peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    trainer = transformers.Trainer(
        peft.get_peft_model(base, adapters),
        arguments,
        train_dataset=[tokenizer(line) for line in TEXT.splitlines()],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()

    stats = noria.find(base).stats()
    peak = stats.peak_ram if tier == "ram" else stats.peak_vram
    print(
        f"rank {arguments.process_index}: {stats.size >> 20} MiB of weights trained through "
        f"{peak >> 20} MiB of {tier}; the adapter is in {options.output}"
    )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
