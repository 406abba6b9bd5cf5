import json
import math
import struct
from pathlib import Path

import pytest
import torch
from support import TinyModel

import stepwell
from stepwell import CheckpointError, Checkpoints, JSONLinesLogger, LogEvent, StepwellError


def job(root, until, *loggers, resume=True, **options):
    """Saves every 4 steps, monitors every 3, and has a NaN at step 5. It ends as if killed."""
    options["at_end"] = False
    model = TinyModel()
    stepper = stepwell.Stepper(model, {"monitor": {"every": 3}})
    state, reports = {"model": model, "stepper": stepper}, []
    with Checkpoints(root, state, every=4, loggers=loggers, **options) as checkpoints:
        for step in range(1 + (resume and checkpoints.resume()), until + 1):
            stepper.backward(model(torch.randint(16, (12,))))
            if step == 5:
                model.block[0].weight.grad[0, 0] = math.nan
            reports.append(stepper.step())
            checkpoints.log(step, reports[-1])
            checkpoints.log(step, {"reward": torch.tensor(step / 2), "count": step})
            checkpoints.save_if_due(step, {"eval_loss": 0.5})
    return reports


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_run_has_the_lines_of_an_unbroken_one(tmp_path, background):
    reports = job(tmp_path / "a", 9, JSONLinesLogger())
    job(tmp_path / "b", 7, JSONLinesLogger(), background=background)
    with (tmp_path / "b/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    job(tmp_path / "b", 9, JSONLinesLogger(), background=background)
    rows = lines(tmp_path / "b/metrics.jsonl")
    assert rows == lines(tmp_path / "a/metrics.jsonl")
    assert [(r["step"], r["loss"], r["count"]) for r in rows] == [
        (r.step, r.loss, r.step) for r in reports
    ]
    assert [r["step"] for r in rows if "eval_loss" in r] == [4, 8]
    assert [r["step"] for r in rows if "grad_norm/block.0.bias" in r] == [3, 5, 6, 9]
    assert rows[2]["update_norm/embed.weight"] == reports[2].parameters["embed.weight"].update_norm
    assert [rows[4][key] for key in ("skipped", "grad_norm", "culprit")] == [
        *(True, None, "block.0.weight")
    ]
    events = [LogEvent("save", 4), LogEvent("resume", 4), LogEvent("save", 8)]
    assert stepwell.read_log(tmp_path / "b") == stepwell.RunLog(rows, events)
    assert lines(tmp_path / "b/metrics.abandoned.jsonl") == rows[4:7]


def test_the_history_has_a_reports_figures_without_each_parameters(tmp_path):
    reports = job(tmp_path, 4)
    rows = stepwell.read_log(tmp_path).rows
    assert [row["grad_norm"] for row in rows] == [report.grad_norm for report in reports]
    assert not any("/" in key for row in rows for key in row)


def test_a_run_that_is_refused_leaves_the_log_alone_and_an_overwrite_empties_it(tmp_path):
    job(tmp_path, 6, JSONLinesLogger())
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(CheckpointError, match="from another run"):
        job(tmp_path, 6, JSONLinesLogger(), resume=False)
    assert (tmp_path / "metrics.jsonl").read_bytes() == before
    job(tmp_path, 2, JSONLinesLogger(), resume=False, overwrite=True)
    assert (len(lines(tmp_path / "metrics.jsonl")), stepwell.read_log(tmp_path).events) == (2, [])


@pytest.mark.parametrize("text", ['{"step": 1, "accuracy": 0.5}\n', "notes", "[" * 10**5 + "\n"])
def test_another_programs_file_is_never_cut(tmp_path, text):
    (path := tmp_path / "theirs.jsonl").write_text(text)
    for _ in range(2):
        with pytest.raises(StepwellError, match="line 1: stepwell did not write this"):
            job(tmp_path / "run", 1, JSONLinesLogger(path))
    assert path.read_text() == text


def test_the_first_releases_log_goes_on(tmp_path):
    job(tmp_path, 4)
    rows = [{"step": step, "tokens_per_second": 1} for step in range(1, 7)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job(tmp_path, 5, JSONLinesLogger())
    *kept, new = lines(tmp_path / "metrics.jsonl")
    assert (kept, new["step"]) == (rows[:4], 5)


def test_bad_arguments_are_named(tmp_path):
    for loggers in (JSONLinesLogger(), ["tensorboard"], "wandb"):
        with pytest.raises(CheckpointError, match=r"give a list, such as"):
            Checkpoints(tmp_path, {}, loggers=loggers)
    with pytest.raises(CheckpointError, match="the metric 'loss' is 'low'"):
        Checkpoints(tmp_path, {}).log(1, {"loss": "low"})
    with pytest.raises(StepwellError, match="in a bucket; give the logger a local path"):
        JSONLinesLogger().start("s3://bucket/run", 0)
    (tmp_path / "file").touch()
    with pytest.raises(StepwellError, match=r"cannot write .*file/log"):
        job(tmp_path / "run", 1, JSONLinesLogger(tmp_path / "file/log"))


def test_a_run_in_a_bucket_logs_locally_and_is_read_from_its_url(tmp_path):
    import stores

    with stores.moto() as port:
        url, options = stores.new_url(), stores.s3_options(port)
        job(url, 5, JSONLinesLogger(tmp_path / "log.jsonl"), storage_options=options)
        log = stepwell.read_log(url, storage_options=options)
    assert [row["loss"] for row in log.rows] == [r["loss"] for r in lines(tmp_path / "log.jsonl")][
        :4
    ]
    assert log.events == [LogEvent("save", 4)]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = stepwell.TensorBoardLogger()
    reports = job(tmp_path, 7, logger)[:4] + job(tmp_path, 9, logger)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in board.Scalars("loss")] == [(r.step, r.loss) for r in reports]
    assert [e.step for e in board.Scalars("weight_norm/embed.weight")] == [3, 6, 9]
    assert [e.step for e in board.Tensors("events/resume/text_summary")] == [4]


def wandb_history(path):
    """An offline run's rows. Its file is a LevelDB log of protocol buffers, in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = Path(path).read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += (-at % 2**15) * (-at % 2**15 < 7)
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            if items:
                yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


def test_weights_and_biases_gets_the_rows_offline(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    wandb = pytest.importorskip("wandb")
    job(tmp_path / "run", 5)
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    try:
        reports = job(tmp_path / "run", 9, stepwell.WandbLogger(project="tests", settings=quiet))
    finally:
        wandb.teardown()
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = list(wandb_history(path))
    assert [(r["step"], r["loss"]) for r in rows if "loss" in r] == [
        (r.step, r.loss) for r in reports
    ]
    assert [r["culprit"] for r in rows if r.get("skipped")] == ["block.0.weight"]
    assert [r["step"] for r in rows if "events/resume" in r or "events/save" in r] == [4, 8]
