"""How long a save holds up the Trainer on SmolLM2-135M: ours in the background, and the stock one.

The two trainers take turns. A pause lasts from a step's end to the next step's beginning.
"""

import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
import transformers

from benchmarks.harness import Timing, table, timing_options
from stepwell.integrations.transformers import Trainer

MODEL, EVERY, SAVES = "HuggingFaceTB/SmolLM2-135M", 4, 3


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.begins: list[float] = []
        self.ends: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.begins.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def run(kind: type[transformers.Trainer], **options: Any) -> Clock:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = torch.randint(model.config.vocab_size, (64, 128), generator=torch.manual_seed(0))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=EVERY * SAVES + 1,
            save_steps=EVERY,
            save_total_limit=1,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = kind(
            model, arguments, train_dataset=data, callbacks=[clock := Clock()], **options
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock


def main() -> None:
    options = timing_options(__doc__, rounds=2)
    transformers.logging.disable_progress_bar()
    ways = {
        "The stock Trainer": lambda: run(transformers.Trainer),
        "stepwell, in the background": lambda: run(Trainer, checkpoints={"background": True}),
    }
    first, later, cycles = (defaultdict[str, list[float]](list) for _ in range(3))
    for _ in range(options.rounds):
        for name, way in ways.items():
            clock = way()
            saved = range(EVERY, len(clock.begins), EVERY)
            pauses = [clock.begins[step] - clock.ends[step - 1] for step in saved]
            first[name].append(pauses[0])
            later[name] += pauses[1:]
            cycles[name] += [clock.ends[b - 1] - clock.ends[a - 1] for a, b in pairwise(saved)]
    stock = Timing(later["The stock Trainer"]).median
    header = "The first pause, ms", "Later pauses, ms", f"A save and {EVERY} steps, ms"
    table(
        ["Trainer", *header, "Later pauses over the stock ones"],
        [
            [
                name,
                *(Timing(each[name]) for each in (first, later, cycles)),
                f"{Timing(later[name]).median / stock:.3f}x",
            ]
            for name in ways
        ],
    )


if __name__ == "__main__":
    main()
