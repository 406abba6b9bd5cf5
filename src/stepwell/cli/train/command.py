"""The command's options."""

import json
import math
import os
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from stepwell import CheckpointError, Checkpoints, RollBack, StepwellError
from stepwell.cli.console import console, say
from stepwell.cli.extras import require
from stepwell.cli.options import AsJSON, Dialect, DType, Host, Overrides, Section
from stepwell.cli.train.corpus import Corpus
from stepwell.cli.train.settings import (
    DEFAULT_LENGTH,
    DEFAULT_STEPS,
    Engine,
    Settings,
    choose_recipe,
)
from stepwell.cli.train.sources import find
from stepwell.text import read_text

_LONG_RUN = 10**9
"""Stands for the length in steps while the recipe is checked, before the data has been read."""


def train(
    model: Annotated[
        str | None, Option(help="A Hub name or a folder.  [default: a new byte-level Llama]")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            help="A file (text, JSON, CSV or Parquet, compressed or not), a folder, a quoted "
            "pattern or a Hub name.  [default: Python's own manual]"
        ),
    ] = None,
    recipe: Annotated[
        Path | None, Option(help="In any dialect.  [default: AdamW, cosine, clip at 1]")
    ] = None,
    overrides: Overrides = None,
    dialect: Dialect = None,
    section: Section = None,
    host: Host = None,
    steps: Annotated[
        int | None, Option(min=1, help=f"Updates.  [default: the recipe's, or {DEFAULT_STEPS}]")
    ] = None,
    epochs: Annotated[
        float | None, Option(help="Passes over the data, in place of --steps.")
    ] = None,
    out: Annotated[
        str, Option(help="The run's folder or URL. A run found there goes on.")
    ] = "runs/train",
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 100,
    keep: Annotated[int, Option(min=1, help="The checkpoints to keep, besides the best.")] = 3,
    eval_every: Annotated[int, Option(min=1, help="Steps between evaluations.")] = 100,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For weights, order and dropout.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="Sequences in a micro-batch.")] = 16,
    accumulate: Annotated[int, Option(min=1, help="Micro-batches in an update.")] = 1,
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            help=f"Tokens in a sequence.  [default: {DEFAULT_LENGTH}, or whole conversations]",
        ),
    ] = None,
    dtype: Annotated[
        DType, Option(help="Of weights and gradients; auto is the model's own, or bfloat16.")
    ] = DType.auto,
    device: Annotated[str, Option(help="Such as cpu or cuda:1.")] = "auto",
    engine: Annotated[
        Engine, Option(help="Under torchrun or accelerate launch. deepspeed is ZeRO 2.")
    ] = Engine.auto,
    lora: Annotated[bool, Option("--lora", help="Train adapters on the linear layers.")] = False,
    lora_rank: Annotated[int, Option(min=1, help="Their rank.")] = 8,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Delete the run in --out, and start afresh.")
    ] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also log to tensorboard/ in the run's folder.")
    ] = False,
    tokenizer: Annotated[
        str | None, Option(help="A Hub name, a folder, or 'bytes'.  [default: the model's]")
    ] = None,
    text_field: Annotated[
        str | None,
        Option(
            help="The column of the text or the messages, or those of a prompt and its answer, "
            "as in question,answer.  [default: by their names]"
        ),
    ] = None,
    prompt: Annotated[str, Option(help="How the sample begins.")] = "The",
    sample_tokens: Annotated[int, Option(min=0, help="The sample's length; 0 for none.")] = 200,
    as_json: AsJSON = False,
    data_config: Annotated[str | None, Option(help="A Hub dataset's configuration.")] = None,
    data_split: Annotated[
        str | None, Option(help="Of a Hub dataset or a folder.  [default: train]")
    ] = None,
    eval_data: Annotated[
        str | None, Option(help="As --data, to evaluate on.  [default: the last 5% of --data]")
    ] = None,
    eval_split: Annotated[
        str | None, Option(help="Of --eval-data, or else --data.  [default: validation or test]")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file, for conversations.  [default: the tokenizer's]")
    ] = None,
    wandb: Annotated[
        str | None, Option(metavar="PROJECT", help="Also log to Weights & Biases.")
    ] = None,
    roll_back: Annotated[
        int, Option(min=0, help="The most times to go back after 3 skips in 20 steps.")
    ] = 0,
) -> None:
    """Train a causal language model. Run it again to resume, after any kill."""
    is_first = os.environ.get("RANK", "0") == "0"
    console.quiet = not is_first
    try:
        root = Checkpoints(out, {}, on_signal=False).root
    except CheckpointError as cause:
        raise StepwellError(f"--out is a URL or a path that cannot be used: {cause}") from cause
    if epochs is not None and (steps is not None or not 0 < epochs < math.inf):
        raise StepwellError("give either --steps, or --epochs with a number above 0")
    if lora and model is None:
        raise StepwellError("--lora adapts a trained model; name one with --model")
    read_recipe = partial(
        choose_recipe,
        recipe,
        pretrained=model is not None,
        overrides=overrides or [],
        dialect=dialect,
        section=section,
        host=host,
    )
    chosen = read_recipe(total_steps=steps if epochs is None else _LONG_RUN)
    if dict(chosen.optimizer).get("gradient_release") and accumulate > 1:
        raise StepwellError(
            "gradient_release updates during each backward, so it cannot accumulate; "
            "leave out --accumulate, or turn gradient_release off"
        )
    for note in chosen.notes:
        say(f"note: {note}")
    template = read_text(chat_template.expanduser(), StepwellError) if chat_template else None
    corpus = eval_corpus = None
    if data is not None:
        corpus = Corpus(data, find(data, data_config, data_split), text_field)
    elif data_config or data_split or (eval_split and not eval_data):
        raise StepwellError("a --data-config or a split chooses a part of --data; give --data")
    if (eval_data := data if eval_split and eval_data is None else eval_data) is not None:
        config = data_config if eval_data == data else None
        files = find(eval_data, config, eval_split, usual=("validation", "test"))
        eval_corpus = Corpus(eval_data, files, text_field)
        corpus = corpus and corpus.without(eval_corpus)
    require("transformers", "stepwell train")
    for package, is_wanted in {"tensorboard": tensorboard, "wandb": wandb}.items():
        if is_wanted:
            require(package, f"--{package}")
    from stepwell.cli.train.run import run  # importing transformers is slow

    settings = Settings(
        recipe=chosen,
        read_recipe=read_recipe,
        epochs=epochs or chosen.schedule.total_epochs,
        model=model,
        tokenizer=tokenizer,
        chat_template=template,
        dtype=dtype,
        device=device,
        engine=engine,
        lora=lora_rank if lora else 0,
        seq_len=seq_len,
        batch_size=batch_size,
        accumulate=accumulate,
        seed=seed,
        out=str(root if "://" in out else Path(out).expanduser()),
        is_in_bucket=not isinstance(root, Path),
        save_every=save_every,
        eval_every=eval_every,
        keep=keep,
        overwrite=overwrite,
        tensorboard=tensorboard,
        wandb=wandb,
        monitored=recipe is None,
        roll_back=RollBack(limit=roll_back, data="data") if roll_back else None,
        prompt=prompt,
        sample_tokens=sample_tokens,
    )
    try:
        result = run(settings, corpus, eval_corpus)
    except KeyboardInterrupt:
        say("interrupted; run the same command to go on from the last checkpoint")
        raise typer.Exit(130) from None
    except SystemExit as ending:
        if ending.code == 128 + signal.SIGTERM:  # as Checkpoints ends a run, once it has saved
            say("terminated; the last step is saved, so run the same command to go on")
        raise
    if is_first:
        print(json.dumps(result.to_dict()) if as_json else result)
