import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import llama

import stepwell
from stepwell import LogEvent, RunLog
from stepwell.cli.plot.picture import draw
from stepwell.cli.plot.series import layer_map, smoothed


def is_picture(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def library_run(root):
    with stepwell.Checkpoints(root, {"model": torch.nn.Linear(1, 1)}) as checkpoints:
        for step in range(1, 6):
            checkpoints.log(step, {"loss": 1 / step, "lr": 1e-3})
        checkpoints.save(5)


def test_a_library_run_is_drawn_and_its_checkpoint_is_left_alone(cli):
    library_run("run")
    assert cli("plot", "run")[:2] == (0, "run/metrics.png\n")
    assert cli("plot", "run/checkpoint-5")[:2] == (0, "metrics.png\n")
    assert is_picture("run/metrics.png")


def test_the_trainers_run_is_compared_with_ours_whatever_their_names(cli):
    import transformers

    theirs, tokens = r"_$\frac$ [red]", torch.arange(8)
    options = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "report_to": []}
    arguments = transformers.TrainingArguments(theirs, use_cpu=True, **options)
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    (trainer := transformers.Trainer(llama(), arguments, train_dataset=data)).train()
    log, logged = stepwell.read_log(theirs), trainer.state.log_history[:4]
    assert [(r["loss"], r["lr"]) for r in log.rows] == [
        (r["loss"], r["learning_rate"]) for r in logged
    ]
    assert log.events == [LogEvent("save", 2), LogEvent("save", 4)]
    library_run("ours")
    assert cli("plot", theirs, "ours", "--out", "both.png")[:2] == (0, "both.png\n")
    legend = draw({theirs: log}, None).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == [theirs, "save"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_reads_alike_however_it_was_saved(tmp_path, encoding):
    text = '{"step": 1, "loss": 2}\r\n\r\n{"step": 2.0, "loss": NaN, "é": 1}\r\n{"step": 3, "l'
    (tmp_path / "m.jsonl").write_bytes(text.encode(encoding))
    first, second = stepwell.read_log(tmp_path / "m.jsonl").rows
    assert (first, second["é"], math.isnan(second["loss"])) == ({"step": 1, "loss": 2}, 1, True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("none", None, "none does not exist"),
        ("m.jsonl", "", "has no logged steps yet"),
        ("m.csv", "step,loss\n1,2\n", "line 1: this is no step's metrics"),
        ("m.jsonl", "[" * 10**5 + "\n", "line 1: this is no step's metrics"),
        ("m.jsonl", '{"step": 1, "grad_norm/w": [1]}\n', "grad_norm/w is [1]; give a number"),
        ("m.jsonl", '{"step": 1, "reward": 1}\n', "none of loss, eval_loss, lr or grad_norm"),
        ("trainer_state.json", json.dumps({"log_history": 3}), "has no logged steps yet"),
    ],
    ids=range(7),
)
def test_what_cannot_be_drawn_is_named(cli, name, text, message):
    if text is not None:
        Path(name).write_text(text)
    code, _, error = cli("plot", name)
    assert (code, message in " ".join(error.split())) == (1, True), error


def rows_with_a_spike(steps, at):
    names = [f"model.layers.{n}.{part}.weight" for n in range(12) for part in "abcd"]
    rows = [{"step": s, "loss": 1.0, **{f"grad_norm/{n}": 1 for n in names}} for s in range(steps)]
    rows[at] |= {"grad_norm/model.layers.10.b.weight": 97**0.5, "skipped": True}
    return rows


def test_the_map_has_a_row_for_each_block_and_loses_no_spike_of_a_long_run():
    rows = rows_with_a_spike(3000, 1234)
    rows[7]["grad_norm/model.layers.1.a.weight"] = None
    layers, edges, ratios, _ = layer_map(rows)
    assert layers == [f"model.layers.{n}" for n in range(12)]
    assert np.argwhere(ratios > 1).tolist() == [
        [1, 0],
        [10, column := edges.searchsorted(1234) - 1],
    ]
    assert (ratios[1, 0], ratios[10, column], len(edges)) == (math.inf, pytest.approx(5), 401)


def test_skips_saves_and_resumes_are_marked_at_their_steps():
    events = [LogEvent("save", 2), LogEvent("resume", 2), LogEvent("roll_back", 4)]
    loss, layers = draw({"run": RunLog(rows_with_a_spike(9, 6), events)}, None).axes
    marks = {(m.get_marker(), m.get_linestyle()): [*m.get_xdata()] for m in loss.lines}
    expected = {
        ("x", "None"): [6],
        ("^", "None"): [2],
        ("None", "--"): [2, 2],
        ("None", ":"): [4, 4],
    }
    assert marks == marks | expected
    assert [label.get_text() for label in layers.get_yticklabels()][:2] == ["layers.0", "layers.1"]


@given(st.integers(0, 60), st.integers(1, 80), st.floats(-9, 9))
def test_smoothing_leaves_a_straight_line_where_it_is(length, points, slope):
    line = 3 + slope * np.arange(length)
    inner = slice(max(0, length - points // 2))
    assert smoothed(line, points)[inner] == pytest.approx(line[inner], abs=1e-9)


def test_smoothing_is_a_running_mean():
    assert smoothed(np.array([0.0, 3, 0, 0, 6]), 3).tolist() == [0, 1, 1, 2, 3]
