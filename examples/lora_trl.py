"""Fine-tune with LoRA in TRL. See docs/lora-trl.md.

python examples/lora_trl.py
python examples/lora_trl.py --model HuggingFaceTB/SmolLM2-135M --data pairs.jsonl --lr 2e-4
"""

import argparse
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

from stepwell.integrations.trl import SFTTrainer


def tiny_base(folder: Path) -> str:
    """A random Llama with a byte tokenizer, which stands in for a pretrained model."""
    if not (folder / "model.safetensors").exists():
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        tokenizer.save_pretrained(folder)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.1,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
            bos_token_id=None,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder.resolve())


def sums() -> datasets.Dataset:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    return datasets.Dataset.from_list([{"text": f"{a} plus {b} is {a + b}."} for a, b in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hub name or a folder; by default a tiny random Llama")
    parser.add_argument("--data", help="JSON Lines in one of TRL's formats; by default, sums")
    parser.add_argument("--out", type=Path, default="runs/lora")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args()

    transformers.set_seed(0)
    base = args.model or tiny_base(args.out / "base")
    transformers.set_seed(0)  # for the adapter, whether or not the base was there
    trainer = SFTTrainer(
        model=base,
        train_dataset=datasets.Dataset.from_json(args.data) if args.data else sums(),
        peft_config=peft.LoraConfig(
            r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        args=trl.SFTConfig(
            output_dir=str(args.out),
            max_steps=args.steps,
            learning_rate=args.lr,
            lr_scheduler_type="cosine",
            warmup_steps=args.steps // 10,
            optim="adamw_8bit",
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            save_steps=args.save_every,
            save_total_limit=2,
            logging_steps=args.save_every,
            bf16=torch.cuda.is_available(),
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
        ),
    )
    trainer.train(resume_from_checkpoint=True)  # starts afresh if there is no checkpoint yet


if __name__ == "__main__":
    main()
