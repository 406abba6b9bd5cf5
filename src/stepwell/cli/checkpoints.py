"""`stepwell inspect`, `verify`, `export` and `prune`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Argument, BadParameter, Exit, Option

import stepwell
from stepwell.cli.console import size
from stepwell.cli.options import AsJSON, DType

# Paths are text, as `Path` would drop a slash from a URL.
Source = Annotated[
    str, Argument(help="A checkpoint or a run's folder, ours or another tool's. It may be a URL.")
]


class Target(StrEnum):
    pretrained = "pretrained"
    trainer = "trainer"


def inspect(path: Source, as_json: AsJSON = False) -> None:
    """Show a checkpoint's kind, step, metrics and sizes, and what can be resumed from it."""
    found = stepwell.inspect_checkpoints(path)
    if as_json:
        print(json.dumps(list(map(asdict, found)), default=str))
        return
    for info in found:
        weights = ", ".join(f"{count:,} {dtype}" for dtype, count in info.elements.items())
        metrics = ", ".join(
            f"{name} {'not finite' if value is None else format(value, '.6g')}"
            for name, value in info.metrics.items()
        )
        rows = {
            "step": "unknown" if info.step is None else info.step,
            **({"metrics": metrics} if metrics else {}),
            "size": size(info.bytes),
            "weights": (weights or "none") + (", with masters" if info.has_masters else ""),
            "resumable": ", ".join(info.resumable),
        }
        print(f"{info.path}{' (best)' if info.best else ''}\n  kind: {info.kind}")
        for label, value in ({"unreadable": info.problem} if info.problem else rows).items():
            print(f"  {label}: {value}")


def verify(
    path: Source,
    finite: Annotated[
        bool, Option("--finite", help="Also look for NaN and infinity in weights and moments.")
    ] = False,
    as_json: AsJSON = False,
) -> None:
    """Read every byte, and exit with 1 if any checkpoint is not whole."""
    found = stepwell.verify_checkpoints(path, finite=finite)
    if as_json:
        print(json.dumps([{"path": str(each), "problems": found[each]} for each in found]))
    else:
        for folder, problems in found.items():
            print(f"{'damaged' if problems else 'ok'}: {folder}", *problems, sep="\n  ")
    if any(found.values()):
        raise Exit(1)


def export(
    path: Source,
    out: Annotated[str, Argument(help="A new folder, or its URL.")],
    dtype: Annotated[
        DType, Option(help="auto is the model's own. Any other comes from the master weights.")
    ] = DType.auto,
    max_shard_size: Annotated[str, Option(help="Of each file, as in 500MB.")] = "5GB",
    to: Annotated[
        Target, Option(help="trainer adds all that transformers' own Trainer needs to go on.")
    ] = Target.pretrained,
    entry: Annotated[
        str | None, Option(help="Which module of the state.  [default: model, or the only one]")
    ] = None,
    best: Annotated[bool, Option("--best", help="Take the run's best checkpoint.")] = False,
    ema: Annotated[
        bool, Option("--ema", help="Take the optimizer's EMA, or its schedule-free average.")
    ] = False,
    average: Annotated[
        int | None, Option(min=1, metavar="N", help="Take the mean of the last N checkpoints.")
    ] = None,
    merge_lora: Annotated[
        bool, Option("--merge-lora", help="Write the base model with the adapter merged in.")
    ] = False,
    base: Annotated[
        str | None, Option(help="The base's folder.  [default: where the adapter's config says]")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the merge run the base's own code.")
    ] = False,
    as_json: AsJSON = False,
) -> None:
    """Write a model as its own library would, with its config, code and tokenizer."""
    try:
        limit = TypeAdapter(ByteSize).validate_python(max_shard_size)
    except ValidationError:
        raise BadParameter("give a size such as 500MB", param_hint="--max-shard-size") from None
    files = stepwell.export_checkpoint(
        path,
        out,
        dtype=dtype.torch,
        max_shard_size=limit,
        to=to.value,
        entry=entry,
        best=best,
        ema=ema,
        average=average,
        merge_lora=merge_lora,
        base=base,
        trust_remote_code=trust_remote_code,
    )
    print(json.dumps(list(map(str, files))) if as_json else "\n".join(map(str, files)))


def prune(
    path: Annotated[str, Argument(help="A run's folder, or its URL.")],
    keep: Annotated[int, Option(min=1, help="How many of the newest whole checkpoints stay.")],
    keep_every: Annotated[int | None, Option(min=1, help="Multiples of this step stay.")] = None,
    foreign: Annotated[
        bool, Option("--foreign", help="Delete other tools' checkpoints too.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJSON = False,
) -> None:
    """Delete old checkpoints. The best one stays, and so does any that is damaged."""
    verdicts = stepwell.prune_checkpoints(
        path, keep, keep_every=keep_every, foreign=foreign, dry_run=dry_run
    )
    if as_json:
        print(json.dumps([{"path": str(each), "kept_as": why} for each, why in verdicts.items()]))
        return
    gone = "would delete" if dry_run else "deleted"
    for folder, why in verdicts.items():
        print(f"{gone} {folder}" if why is None else f"kept {folder} ({why})")
