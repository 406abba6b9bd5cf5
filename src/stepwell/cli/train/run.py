"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stepwell import Checkpoints, JSONLinesLogger, Recipe, Stepper, StepwellError
from stepwell.cli.console import say
from stepwell.cli.train import engines, models
from stepwell.cli.train.cache import tokens_of
from stepwell.cli.train.chat import Template, form_of, split_conversations
from stepwell.cli.train.corpus import Corpus, Form, builtin_documents
from stepwell.cli.train.inference import evaluate, mean_loss, sample
from stepwell.cli.train.loader import Loader
from stepwell.cli.train.progress import progress
from stepwell.cli.train.settings import Settings
from stepwell.cli.train.tokens import Stream, count_tokens, inputs_and_labels, split, tokenise


@dataclass(frozen=True)
class Result:
    step: int
    tokens_seen: int
    skipped_steps: int
    eval_loss: float
    checkpoint: str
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
        if self.sample is not None:  # a young model may write a terminal's control codes
            shown = (c if c.isprintable() or c in "\n\t" else "\ufffd" for c in self.sample)
            lines.append(f"sample:\n{''.join(shown)}")
        return "\n".join(lines)


def run(settings: Settings, recipe: Recipe, corpus: Corpus | None) -> Result:
    world = engines.join(settings.engine, settings.device)
    transformers.set_seed(settings.seed)
    model, tokenizer = models.load(settings, world.device)
    if corpus is None:
        tokens = tokenise(builtin_documents(), tokenizer)
        return _train(settings, recipe, world, model, tokenizer, tokens)
    with tokens_of(corpus, tokenizer) as stream:
        return _train(settings, recipe, world, model, tokenizer, stream)


def _train(
    settings: Settings,
    recipe: Recipe,
    world: engines.World,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tokens: Stream,
) -> Result:
    chat = (form := form_of(tokens)) is not None
    if form is Form.ALPACA and not tokenizer.chat_template:  # so that checkpoints have it
        tokenizer.chat_template = Template(tokenizer).source(form)
    training, held_out = (split_conversations if chat else split)(tokens, settings.seq_len)
    model_name = settings.model and Path(settings.model).resolve().name  # a folder may be moved
    loader = Loader(training, settings.batch_size, settings.seed, model_name, world)
    highest = max(loader.highest_token, int(inputs_and_labels(held_out)[0].max()))
    if highest >= (size := models.vocabulary_size(model)):
        raise StepwellError(
            f"the tokenizer gives token {highest}, but the model has only {size}; "
            "name the model's own with --tokenizer"
        )
    say(
        f"{model.num_parameters():,} parameters in {str(model.dtype).removeprefix('torch.')} on "
        f"{model.device}; {loader.token_count:,} {'assistant ' * chat}tokens, "
        f"{count_tokens(held_out):,} held out"
    )
    model = models.with_lora(model, settings.lora) if settings.lora else model
    stepper = world.stepper(model.train(), recipe, len(loader), monitored=settings.monitored)
    if world.rank:  # for its own dropout
        transformers.set_seed((settings.seed + world.rank) % 2**32)

    held_out_loss = partial(evaluate, stepper, held_out, settings.batch_size)
    with Checkpoints(
        settings.out,
        {"model": model, "data": loader, "stepper": stepper},
        at_end=False,  # the loop saves its last step after evaluating it
        keep=settings.keep,
        overwrite=settings.overwrite,
        tokenizer=tokenizer,
        consolidate=True,
        loggers=[JSONLinesLogger(), *settings.loggers],
        roll_back=settings.roll_back,
    ) as checkpoints:
        if start := checkpoints.resume():
            say(
                f"resumed from step {start}" + (", and the run is complete" if stepper.done else "")
            )
        checkpoints.save_if_due(start)  # another writer is refused before any work is done
        if settings.roll_back and not start:
            checkpoints.save(0)
        eval_loss = _loop(settings, stepper, loader, checkpoints, held_out_loss)

    text, is_whole = None, stepper.engine in ("local", "ddp")
    if settings.sample_tokens and math.isfinite(eval_loss) and is_whole and not world.rank:
        opening = Template(tokenizer).prompt(settings.prompt, form) if form else settings.prompt
        text = sample(model, tokenizer, opening, settings.sample_tokens)
    engines.leave()
    return Result(
        step=stepper.step_count,
        tokens_seen=stepper.tokens_seen,
        skipped_steps=stepper.skipped_steps,
        eval_loss=eval_loss,
        checkpoint=str(settings.out / f"checkpoint-{stepper.step_count}"),
        sample=text,
    )


def _loop(
    settings: Settings,
    stepper: Stepper,
    loader: Loader,
    checkpoints: Checkpoints,
    held_out_loss: Callable[[], float],
) -> float:
    """Gives the last held-out loss."""
    metrics: dict[str, float] = {}
    with progress(stepper.step_count, stepper.recipe.schedule.total_steps or 0) as show:
        while not stepper.done:
            began, tokens_before = time.perf_counter(), stepper.tokens_seen
            for batch in stepper.accumulate(loader.window(settings.accumulate), count_tokens):
                stepper.backward(mean_loss(stepper, batch))
            row = (report := stepper.step()).to_dict()  # which waits for the device
            seconds = time.perf_counter() - began
            speed = {"tokens_per_second": (stepper.tokens_seen - tokens_before) / seconds}
            checkpoints.log(step := report.step, report, in_history=False)
            checkpoints.log(step, speed, in_history=False)
            checkpoints.save_if_due(step)
            if stepper.step_count != step:  # it has rolled back
                continue

            evaluating, saving = (
                stepper.done or step % every == 0
                for every in (settings.eval_every, settings.save_every)
            )
            metrics = {"eval_loss": held_out_loss()} if evaluating else {}
            if step % settings.eval_every == 0 and stepper.recipe.schedule.name == "plateau":
                stepper.observe(metrics["eval_loss"])
            checkpoints.log(step, metrics, in_history=False)
            show(row | speed | metrics)
            if saving:
                checkpoints.save(step, metrics)
    return metrics["eval_loss"] if metrics else held_out_loss()
