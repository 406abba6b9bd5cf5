"""Fine-tunes SmolLM2-135M on Python's manual with `stepwell train`, and with the stock Trainer.

Each of our runs is killed after its first checkpoint, resumed, exported, and opened by
transformers, where every run's held-out loss is measured.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

import torch
import transformers
import yaml

import stepwell
from benchmarks.harness import table
from stepwell.cli.train.corpus import builtin_documents
from stepwell.cli.train.tokens import Packed, collate, count_targets, tokenise

MODEL, STEPS, BATCH, LENGTH = "HuggingFaceTB/SmolLM2-135M", 20, 2, 128
SETTINGS = {"learning_rate": 2e-5, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1}
"""Those of open-r1's GRPO demo config."""


def data() -> tuple[Packed, Packed]:
    tokens = tokenise(builtin_documents(), transformers.AutoTokenizer.from_pretrained(MODEL))
    return Packed(tokens, len(tokens), LENGTH).split()


@torch.no_grad()
def held_out_loss(name: str | Path) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = list(stepwell.DataLoader(data()[1], 4, collate_fn=collate))
    total = sum(model(**batch).loss.item() * count_targets(batch) for batch in batches)
    return total / sum(map(count_targets, batches))


def stock(config: Path, out: Path) -> None:
    """On fp32 weights: on bf16 ones it keeps no master, and loses updates this small."""
    given = yaml.safe_load(config.read_text())
    loader = stepwell.DataLoader(data()[0], 1, shuffle=True, collate_fn=collate)
    rows = [{key: batch[key][0] for key in batch} for batch in islice(loader, STEPS * BATCH)]
    arguments = transformers.TrainingArguments(
        str(out),
        learning_rate=float(given["learning_rate"]),
        lr_scheduler_type=given["lr_scheduler_type"],
        warmup_steps=given["warmup_ratio"],
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        use_cpu=True,
    )
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    rates = (BATCH * (LENGTH - 1) / (end - start) for start, end in pairwise(ends))
    (out / "metrics.jsonl").write_text(
        "\n".join(json.dumps({"tokens_per_second": r}) for r in rates)
    )


def peak_bytes(command: list[object], kill_at: Path | None = None) -> int:
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    if kill_at is not None:
        while not kill_at.exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
        process.wait()
        return peak_bytes(command)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return usage.ru_maxrss * 1024


def figures(out: Path, weights: Path, peak: int) -> list[str]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    speed = statistics.median(row["tokens_per_second"] for row in rows)
    size = stepwell.inspect_checkpoints(out)[-1].bytes
    return [
        f"{held_out_loss(weights):.4f}",
        f"{speed:.0f}",
        f"{peak / 1e9:.2f}",
        f"{size / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="in transformers' keys")
    parser.add_argument("--stock", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stock:
        return stock(options.config, options.stock)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder, config = Path(scratch), options.config or Path(scratch, "config.yaml")
        (folder / "config.yaml").write_text(yaml.safe_dump(SETTINGS))
        rows = [["Before training", f"{held_out_loss(MODEL):.4f}", "", "", ""]]
        for state, master in ((32, 32), (8, 24)):
            out = folder / f"{state}-{master}"
            command = [
                "-m",
                "stepwell",
                "train",
                "--model",
                MODEL,
                "--recipe",
                config,
                "--out",
                out,
            ]
            command += ["--steps", STEPS, "--batch-size", BATCH, "--seq-len", LENGTH, "--keep", 1]
            command += ["--save-every", STEPS // 2, "--sample-tokens", 0]
            command += [
                f"--set=optimizer.state_bits={state}",
                f"--set=optimizer.master_bits={master}",
            ]
            peak = peak_bytes(command, kill_at=out / f"checkpoint-{STEPS // 2}")
            stepwell.export_checkpoint(out, out / "export", dtype=torch.float32)
            rows.append(
                [f"stepwell, bf16 at {state}/{master}", *figures(out, out / "export", peak)]
            )
        out = folder / "stock"
        peak = peak_bytes(["-m", "benchmarks.finetune", "--config", config, "--stock", out])
        rows.append(["Stock Trainer, fp32", *figures(out, out / f"checkpoint-{STEPS}", peak)])
    return table(["Run", "Held-out loss", "Tokens/s", "Peak memory, GB", "Checkpoint, GB"], rows)


if __name__ == "__main__":
    main()
