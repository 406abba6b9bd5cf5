"""The training loop."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

from stepwell import Best, Checkpoints, Stepper, inspect_checkpoints
from stepwell.cli.console import say
from stepwell.cli.train import engines, models
from stepwell.cli.train.cache import tokens_of
from stepwell.cli.train.chat import Padded, Template, form_of
from stepwell.cli.train.corpus import Corpus, Form
from stepwell.cli.train.inference import evaluate, mean_loss, sample
from stepwell.cli.train.progress import progress
from stepwell.cli.train.resuming import Stored, TrainingData
from stepwell.cli.train.settings import DEFAULT_LENGTH, Settings
from stepwell.cli.train.tokens import Packed, Sequences, Stream, Summary, count_targets


@dataclass(frozen=True)
class Result:
    step: int
    tokens_seen: int
    skipped_steps: int
    eval_loss: float
    checkpoint: str
    best_checkpoint: str | None
    sample: str | None

    def to_dict(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so such a loss becomes null."""
        return asdict(self) | ({} if math.isfinite(self.eval_loss) else {"eval_loss": None})

    def __str__(self) -> str:
        lines = [
            f"steps: {self.step} ({self.skipped_steps} skipped), tokens: {self.tokens_seen:,}",
            f"held-out loss: {self.eval_loss:.4f}",
            f"checkpoint: {self.checkpoint}",
        ]
        if self.best_checkpoint not in (None, self.checkpoint):
            lines.append(f"lowest held-out loss: {self.best_checkpoint}")
        if self.sample is not None:  # a young model may write a terminal's control codes
            shown = (c if c.isprintable() or c in "\n\t" else "\ufffd" for c in self.sample)
            lines.append(f"sample:\n{''.join(shown)}")
        return "\n".join(lines)


def run(settings: Settings, corpus: Corpus | None, eval_corpus: Corpus | None) -> Result:
    stored = Stored() if settings.overwrite else Stored.read(settings.out)
    world = engines.join(settings.engine, settings.device)
    transformers.set_seed(settings.seed)
    model, tokenizer = models.load(settings, world.device)
    with ExitStack() as stack:
        tokens = stack.enter_context(tokens_of(corpus, tokenizer))
        if (form := form_of(tokens)) is Form.ALPACA and not tokenizer.chat_template:
            tokenizer.chat_template = Template(tokenizer).source(form)  # so checkpoints have it
        training = _sequences(tokens, settings.seq_len or stored.seq_len, model)
        held_out: Sequences
        if eval_corpus is None:
            training, held_out = training.split()
        else:
            eval_tokens = stack.enter_context(tokens_of(eval_corpus, tokenizer))
            held_out = _sequences(eval_tokens, settings.seq_len, model)
        loader = _loader(settings, model, training, held_out, has_eval_data=bool(eval_corpus))

        recipe, per_step = settings.recipe, settings.batch_size * settings.accumulate * world.size
        if settings.epochs is not None:
            steps = stored.steps_for(settings.epochs, len(training), per_step)
            recipe = settings.read_recipe(total_steps=steps)
        recipe = recipe.with_steps_per_epoch(math.ceil(len(training) / per_step))
        if settings.engine in engines.STAGES and recipe.accumulation.is_wide(settings.accumulate):
            recipe = recipe.changed(accumulation={"fp32": True})  # before DeepSpeed is built
        model = models.with_lora(model, settings.lora) if settings.lora else model
        stepper = world.stepper(model.train(), recipe, len(loader), monitored=settings.monitored)
        if world.rank:  # for its own dropout
            transformers.set_seed((settings.seed + world.rank) % 2**32)

        checkpoints = Checkpoints(
            settings.out,
            {"model": model, "data": loader, "stepper": stepper},
            every=settings.save_every,
            keep=settings.keep,
            keep_best=Best("eval_loss"),
            overwrite=settings.overwrite,
            tokenizer=tokenizer,
            consolidate=True,
            loggers=settings.loggers(recipe),
            roll_back=settings.roll_back,
        )
        stack.enter_context(checkpoints)
        held_out_loss = partial(evaluate, stepper, held_out, settings.batch_size)
        eval_loss = _loop(settings, stepper, loader, checkpoints, held_out_loss)

    text, is_whole = None, stepper.engine in ("local", "ddp")
    if settings.sample_tokens and math.isfinite(eval_loss) and is_whole and not world.rank:
        opening = Template(tokenizer).prompt(settings.prompt, form) if form else settings.prompt
        text = sample(model, tokenizer, opening, settings.sample_tokens)
    engines.leave()
    kept = [] if world.rank else inspect_checkpoints(settings.out)
    return Result(
        step=stepper.step_count,
        tokens_seen=stepper.tokens_seen,
        skipped_steps=stepper.skipped_steps,
        eval_loss=eval_loss,
        checkpoint=f"{settings.out}/checkpoint-{stepper.step_count}",
        best_checkpoint=next((f"{settings.out}/{c.path.name}" for c in kept if c.best), None),
        sample=text,
    )


def _sequences(tokens: Stream, length: int | None, model: PreTrainedModel) -> Packed | Padded:
    """Without a `length`, each conversation is kept whole."""
    if form_of(tokens) is not None:
        return Padded.of(tokens, length)
    default = min(DEFAULT_LENGTH, models.context_length(model) or DEFAULT_LENGTH)
    return Packed(tokens, len(tokens), length or default)


def _loader(
    settings: Settings,
    model: PreTrainedModel,
    training: Sequences,
    held_out: Sequences,
    *,
    has_eval_data: bool,
) -> TrainingData:
    trained, held = Summary.of(training), Summary.of(held_out)
    length = max(training.length, held_out.length)
    models.check_fit(model, settings, length, max(trained.highest_token, held.highest_token))
    say(
        f"{model.num_parameters():,} parameters in {str(model.dtype).removeprefix('torch.')} on "
        f"{model.device}; {trained.targets:,} {'assistant ' * isinstance(training, Padded)}tokens, "
        f"{held.targets:,} held out"
    )
    identity = {
        "--model": settings.model and Path(settings.model).resolve().name,  # a folder may be moved
        "--seq-len": training.length,
        "--data or --tokenizer": f"tokens that hash to {trained.digest}",
        "--eval-data": f"tokens that hash to {held.digest}" if has_eval_data else None,
    }
    return TrainingData(training, settings.batch_size, settings.seed, identity)


def _loop(
    settings: Settings,
    stepper: Stepper,
    loader: TrainingData,
    checkpoints: Checkpoints,
    held_out_loss: Callable[[], float],
) -> float:
    """Gives the last held-out loss."""
    if start := checkpoints.resume():
        say(f"resumed from step {start}" + (", and the run is complete" if stepper.done else ""))
    checkpoints.save_if_due(start)  # another writer is refused before any work is done
    if settings.roll_back and not start:
        checkpoints.save(0)
    metrics: dict[str, float] = {}
    updates, lowest = loader.windows(settings.accumulate), _lowest_loss(checkpoints)
    with progress(start, stepper.recipe.schedule.total_steps or 0) as show:
        while not stepper.done:
            began, tokens_before = time.perf_counter(), stepper.tokens_seen
            for batch in stepper.accumulate(next(updates), count_targets):
                stepper.backward(mean_loss(stepper, batch))
            row = (report := stepper.step()).to_dict()  # which waits for the device
            step, seconds = report.step, time.perf_counter() - began
            speed = {"tokens_per_second": (stepper.tokens_seen - tokens_before) / seconds}

            # Until one checkpoint has a loss, any may be the best, and `keep` deletes none.
            is_first_save = lowest is None and step % settings.save_every == 0
            evaluating = stepper.done or is_first_save or step % settings.eval_every == 0
            metrics = {"eval_loss": held_out_loss()} if evaluating else {}
            if step % settings.eval_every == 0 and stepper.recipe.schedule.name == "plateau":
                stepper.observe(metrics["eval_loss"])
            checkpoints.log(step, report, in_history=settings.is_in_bucket)
            checkpoints.log(step, speed | metrics, in_history=settings.is_in_bucket)
            show(row | speed | metrics)

            is_saved = checkpoints.save_if_due(step, metrics) is not None
            has_rolled_back = stepper.step_count != step
            is_best = evaluating and metrics["eval_loss"] < (math.inf if lowest is None else lowest)
            if is_best and not (is_saved or has_rolled_back):
                checkpoints.save(step, metrics)
            if evaluating or has_rolled_back:
                lowest = _lowest_loss(checkpoints)
    return metrics["eval_loss"] if metrics else held_out_loss()


def _lowest_loss(checkpoints: Checkpoints) -> float | None:
    """None before the first evaluation. The history holds a loss that is not finite as None."""
    losses = (row["eval_loss"] for row in checkpoints.log_history if "eval_loss" in row)
    return min((math.inf if loss is None else loss for loss in losses), default=None)
