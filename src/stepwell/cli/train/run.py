"""The training loop."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import transformers

from stepwell import Checkpoints, Recipe, Stepper, StepwellError
from stepwell.cli.console import say
from stepwell.cli.train import models
from stepwell.cli.train.inference import evaluate, mean_loss, sample
from stepwell.cli.train.loader import Loader
from stepwell.cli.train.metrics import MetricsLog, as_json
from stepwell.cli.train.progress import progress
from stepwell.cli.train.settings import Settings
from stepwell.cli.train.tokens import count_tokens, split, tokenise


@dataclass(frozen=True)
class Result:
    step: int
    tokens_seen: int
    skipped_steps: int
    eval_loss: float
    checkpoint: str
    sample: str | None

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))

    def __str__(self) -> str:
        lines = [
            f"steps: {self.step} ({self.skipped_steps} skipped), tokens: {self.tokens_seen:,}",
            f"held-out loss: {self.eval_loss:.4f}",
            f"checkpoint: {self.checkpoint}",
        ]
        if self.sample is not None:  # a young model may write a terminal's control codes
            shown = (c if c.isprintable() or c in "\n\t" else "\ufffd" for c in self.sample)
            lines.append(f"sample:\n{''.join(shown)}")
        return "\n".join(lines)


def run(settings: Settings, recipe: Recipe, documents: list[str]) -> Result:
    transformers.set_seed(settings.seed)
    model, tokenizer = models.load(settings)
    tokens = tokenise(documents, tokenizer)
    training, held_out = split(tokens, settings.seq_len)
    if (highest := int(tokens.max())) >= (size := models.vocabulary_size(model)):
        raise StepwellError(
            f"the tokenizer gives token {highest}, but the model has only {size}; "
            "name the model's own with --tokenizer"
        )
    model_name = settings.model and Path(settings.model).resolve().name  # a folder may be moved
    loader = Loader(training, settings.batch_size, settings.seed, model_name)
    stepper = Stepper(model.train(), recipe, batches_per_epoch=len(loader))
    say(
        f"{model.num_parameters():,} parameters in {str(model.dtype).removeprefix('torch.')} on "
        f"{model.device}; {count_tokens(training):,} tokens, {count_tokens(held_out):,} held out"
    )

    eval_loss = None
    state: dict[str, Any] = {"model": model, "data": loader, "stepper": stepper}
    with Checkpoints(settings.out, state, keep=settings.keep, tokenizer=tokenizer) as checkpoints:
        if start := checkpoints.resume():
            say(
                f"resumed from step {start}" + (", and the run is complete" if stepper.done else "")
            )
        log = MetricsLog(settings.out / "metrics.jsonl", start)
        with progress(start, recipe.schedule.total_steps or 0) as show:
            while not stepper.done:
                began, tokens_before = time.perf_counter(), stepper.tokens_seen
                for batch in stepper.accumulate(loader.window(settings.accumulate), count_tokens):
                    stepper.backward(mean_loss(model, batch))
                row = stepper.step().to_dict()
                seconds = time.perf_counter() - began
                row["tokens_per_second"] = (stepper.tokens_seen - tokens_before) / seconds

                step, metrics = stepper.step_count, {}
                if stepper.done or step % settings.eval_every == 0:
                    eval_loss = metrics["eval_loss"] = evaluate(
                        model, held_out, settings.batch_size
                    )
                log.write(row | metrics)
                show(row | metrics)
                if stepper.done or step % settings.save_every == 0:
                    log.flush()
                    checkpoints.save(step, metrics)

    if eval_loss is None:
        eval_loss = evaluate(model, held_out, settings.batch_size)
    text = None
    if settings.sample_tokens and math.isfinite(eval_loss):
        text = sample(model, tokenizer, settings.prompt, settings.sample_tokens)
    return Result(
        step=stepper.step_count,
        tokens_seen=stepper.tokens_seen,
        skipped_steps=stepper.skipped_steps,
        eval_loss=eval_loss,
        checkpoint=str(settings.out / f"checkpoint-{stepper.step_count}"),
        sample=text,
    )
