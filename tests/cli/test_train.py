import json
import math
import signal
from pathlib import Path

import pytest
import stores
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import stepwell
from stepwell.cli.train import run
from stepwell.cli.train.corpus import builtin_documents

SMALL = ["--seq-len", 24, "--batch-size", 4, "--sample-tokens", 5, "--data", "text.txt"]
TEXT = builtin_documents()[0][:1200]


@pytest.fixture
def train(cli):
    Path("text.txt").write_text(TEXT, encoding="utf-8")

    def call(*arguments):
        code, out, err = cli("train", *SMALL, "--json", *arguments)
        assert code == 0, err
        return json.loads(out), err

    return call


def metrics(folder="runs/train"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.filterwarnings("ignore:the recipe has changed")
def test_lora_tensorboard_the_plot_and_overwrite(train, cli):
    import peft
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    base = train("--steps", 2, "--out", "base")[0]["checkpoint"]
    arguments = "--model", base, "--lora", "--tensorboard", "--set", "optimizer.lr=1e-2"
    train(*arguments, "--steps", 3)
    result, errors = train(*arguments, "--steps", 5)
    assert "resumed from step 3" in errors
    model = peft.AutoPeftModelForCausalLM.from_pretrained(result["checkpoint"])
    assert all(param.any() for name, param in model.named_parameters() if "lora_B" in name)
    board = EventAccumulator("runs/train/tensorboard").Reload()
    losses = [row["loss"] for row in metrics()]
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses)
    assert cli("plot", "runs/train")[:2] == (0, "runs/train/metrics.png\n")
    assert Path("runs/train/metrics.png").read_bytes().startswith(b"\x89PNG")
    train("--steps", 1, "--overwrite")
    assert len(metrics()) == 1


def test_a_plot_names_a_line_whose_loss_is_no_number(cli):
    losses = enumerate(['"2.5"', "null", '"n/a"'])
    Path("m.jsonl").write_text("".join(f'{{"step": {k}, "loss": {x}}}\n' for k, x in losses))
    code, _, err = cli("plot", "m.jsonl")
    assert (code, "m.jsonl, line 3" in err) == (1, True)


def test_the_demo_learns_offline_and_prints_a_sample(cli):
    code, out, err = cli("train", "--steps", 40, "--batch-size", 4, "--seq-len", 64)
    assert code == 0
    assert "sample:\nThe" in out
    assert "tokens/s" in err
    rows = metrics()
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.3)
    assert rows[-1]["eval_loss"] < 3.3
    assert [row["step"] for row in rows if "update_norm/model.norm.weight" in row] == [
        10,
        20,
        30,
        40,
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_transformers_opens_the_result_and_finds_the_same_held_out_loss(train, dtype):
    result, _ = train("--steps", 8, "--dtype", dtype, "--seq-len", 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(result["checkpoint"])
    assert str(model.dtype) == f"torch.{dtype}"
    ids = transformers.AutoTokenizer.from_pretrained(result["checkpoint"]).encode(TEXT)
    assert bytes(ids) == TEXT.encode()
    held_out = torch.tensor([[*ids, 0][-((len(ids) + 1) // 20) :]])
    loss = model.float()(held_out, labels=held_out).loss.item()
    assert loss == pytest.approx(result["eval_loss"], rel=1e-5)


def test_an_epoch_sees_every_token_once_however_it_is_accumulated(train):
    common = ["--steps", 7, "--dtype", "float32", "--set", "optimizer.eps=1e-3"]
    train(*common, "--batch-size", 8, "--out", "whole")
    train(*common, "--batch-size", 2, "--accumulate", 4, "--out", "parts")
    tokens = len(TEXT.encode()) + 1
    for folder in ("whole", "parts"):
        last = metrics(folder)[-1]
        assert (last["epoch"], last["tokens_seen"]) == (1, tokens - tokens // 20 - 1)
    assert_close(*(load_file(f"{f}/checkpoint-7/model.safetensors") for f in ("whole", "parts")))


def test_epochs_are_whole_passes_even_if_the_batch_size_changes(train):
    tokens = len(TEXT.encode()) + 1
    train("--epochs", 0.5, "--accumulate", 2)
    assert len(metrics()) == 4  # of the 7 that 50 sequences take
    Path("r.yaml").write_text("learning_rate: 1e-3\nwarmup_ratio: 0.5\nlr_scheduler_type: linear")
    train("--epochs", 1, "--batch-size", 13, "--recipe", "r.yaml", "--out", "foreign")
    assert [row["lr"] for row in metrics("foreign")] == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    result, _ = train("--epochs", 2, "--batch-size", 20)
    assert (result["step"], result["tokens_seen"]) == (4 + 1 + 3, 2 * (tokens - tokens // 20 - 1))


def test_eval_data_is_evaluated_whole_and_all_the_rest_is_trained_on(train):
    Path("data").mkdir()
    for name, text in {"a.txt": TEXT[:100], "b.txt": "Held out."}.items():
        Path("data", name).write_text(text)
    result, _ = train("--data", "data", "--eval-data", "data/b.txt", "--epochs", 1)
    assert result["tokens_seen"] == len(TEXT[:100].encode())
    model = transformers.AutoModelForCausalLM.from_pretrained(result["checkpoint"])
    ids = torch.tensor([[*b"Held out.", 0]])
    loss = model.float()(ids, labels=ids).loss.item()
    assert result["eval_loss"] == pytest.approx(loss, rel=1e-5)
    Path("data/a.txt").rename("data/train.txt")
    Path("data/b.txt").rename("data/validation.txt")
    assert train("--data", "data", "--eval-data", "data", "--epochs", 1)[0] == result
    assert train("--data", "data", "--eval-split", "validation", "--epochs", 1)[0] == result


def test_the_best_checkpoint_is_saved_and_kept(train):
    """Learning to write "a" makes "b" less likely, so the first evaluation is the best."""
    Path("text.txt").write_text("a" * 200)
    Path("b.txt").write_text("bcdefgh")
    options = "--eval-data", "b.txt", "--eval-every", 1, "--save-every", 2, "--keep", 1
    train(*options, "--steps", 3)
    result, _ = train(*options, "--steps", 6)
    best = min(metrics(), key=lambda row: row["eval_loss"])["step"]
    assert (best, result["best_checkpoint"]) == (1, "runs/train/checkpoint-1")
    assert [info.step for info in stepwell.inspect_checkpoints("runs/train")] == [1, 6]


def test_sigterm_saves_the_step_and_the_run_ends_as_an_unbroken_one(cli, train, monkeypatch):
    def terminated_in_step_3(stepper, batch):
        if stepper.step_count == 2:
            signal.raise_signal(signal.SIGTERM)
        return mean_loss(stepper, batch)

    options, mean_loss = ("--steps", 5, "--eval-every", 3), run.mean_loss
    with monkeypatch.context() as patch:
        patch.setattr(run, "mean_loss", terminated_in_step_3)
        code, _, err = cli("train", *SMALL, *options)
    assert (code, "the last step is saved" in err) == (143, True)
    assert "resumed from step 3" in train(*options)[1]
    train(*options, "--out", "unbroken")
    ends = (Path(out, "checkpoint-5/model.safetensors") for out in ("runs/train", "unbroken"))
    assert len({path.read_bytes() for path in ends}) == 1
    assert metrics()[2]["eval_loss"] == metrics("unbroken")[2]["eval_loss"]


def test_a_run_in_a_bucket_resumes_and_keeps_its_log(train, monkeypatch):
    with stores.moto() as port:
        for name in ("endpoint", "access_key_id", "secret_access_key", "region"):
            monkeypatch.setenv(f"AWS_{name.upper()}", stores.s3_options(port)[name])
        url = stores.new_url()
        train("--out", url, "--epochs", 0.1)
        result, err = train("--out", f"{url}/", "--epochs", 1, "--batch-size", 21)
        assert "resumed from step 2" in err
        assert result["checkpoint"] == f"{url}/checkpoint-4"
        assert [row["step"] for row in stepwell.read_log(url).rows if "loss" in row] == [1, 2, 3, 4]
    assert [path.name for path in Path().iterdir()] == ["text.txt"]


def test_a_recipe_file_and_overrides_set_the_rates(train):
    Path("r.yaml").write_text("optimizer: {lr: 1e-3}\nschedule: {name: linear, total_steps: 4}")
    train("--recipe", "r.yaml", "--set", "optimizer.lr=4e-3", "--save-every", 1, "--keep", 2)
    assert [row["lr"] for row in metrics()] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    assert sorted(p.name for p in Path("runs/train").glob("ch*")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]


def test_a_finished_run_is_left_alone_or_extended(train):
    first, _ = train("--steps", 3)
    again, err = train("--steps", 3)
    assert (again, len(metrics())) == (first, 3)
    assert "the run is complete" in err
    _, err = train("--steps", 5)
    assert "schedule.total_steps: 3 -> 5" in err
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4, 5]


def test_a_checkpoint_serves_as_the_model_of_a_new_run(train):
    first, _ = train("--steps", 3)
    second, _ = train(
        "--model", first["checkpoint"], "--out", "b", "--steps", 1, "--set", "optimizer.lr=0"
    )
    assert second["eval_loss"] == first["eval_loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", 1], "another --seed (0, not 1)"),
        (["--seq-len", 30], "another --seq-len"),
        (["--data", "other.txt"], "another --data"),
        (["--eval-data", "other.txt"], "another --eval-data"),
        (["--dtype", "float32"], "saved as torch.bfloat16"),
    ],
)
def test_a_different_run_is_not_resumed(cli, train, change, message):
    train("--steps", 2)
    Path("other.txt").write_text(TEXT[::-1], encoding="utf-8")
    code, _, err = cli("train", *SMALL, "--steps", 4, *change)
    assert (code, len(metrics())) == (1, 2)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "[red]absent[/red].txt"], "no file matches --data [red]absent[/red].txt"),
        (["--data", "absent.txt"], "cannot read absent.txt: No such file"),
        (["--data", "empty.txt"], "empty.txt has no text"),
        (["--data", "short.txt"], "only 3 tokens"),
        (["--data", "s3://bucket/a.txt"], "no URL"),
        (["--data", "nobody/nothing"], "nobody/nothing is no local path, and cannot be loaded"),
        (["--data-split", "test"], "--data-split is for a folder or a Hub name"),
        (["--data-config", "en"], "--data-config is for a Hub name"),
        (["--chat-template", "absent.jinja"], "cannot read absent.jinja"),
        (["--recipe", "absent.yaml"], "cannot read absent.yaml"),
        (["--recipe", "endless.yaml"], "give --steps"),
        (["--set", "optimizer.lrr=1"], "did you mean 'lr'"),
        (["--set", "groups=[{match: nothing}]"], "'nothing' matches no parameter"),
        (["--model", "./absent"], "--model ./absent is not a folder"),
        (["--model", "."], "cannot load --model ."),
        (["--out", "."], "metrics.jsonl, line 1: stepwell did not write this"),
        (
            ["--set", "clip.norm=0", "--set", "optimizer.gradient_release=true", "--accumulate", 2],
            "leave out --accumulate",
        ),
        (["--epochs", 0], "--epochs with a number above 0"),
        (["--epochs", 1, "--steps", 1], "either --steps, or --epochs"),
        (["--eval-data", "absent.txt"], "cannot read absent.txt"),
        (["--out", "nosuch://bucket/run"], "cannot use nosuch:// URLs"),
        (["--device", "tpu"], "--device tpu is not available"),
        (["--out", "empty.txt"], "empty.txt is a file"),
        (["--set", "optimizer.lr=1e30", "--set", "skip.max_consecutive=2"], "2 steps in a row"),
    ],
    ids=str,
)
def test_a_mistake_gives_one_message_and_no_traceback(cli, train, arguments, message):
    for name, text in {"empty.txt": " \n", "short.txt": "hi", "endless.yaml": "clip:"}.items():
        Path(name).write_text(text)
    Path("metrics.jsonl").write_text('{"step": 1, "accuracy": 0.5}\n')
    code, out, err = cli("train", *SMALL, *arguments)
    assert (code, out, err.count("error: ")) == (1, "", 1)
    assert message in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_plateau_schedule_follows_the_held_out_loss(train):
    schedule = "schedule: {name: plateau, patience: 0, factor: 0.5, threshold: 0.9}"
    Path("recipe.yaml").write_text(f"optimizer: {{lr: 0.004}}\n{schedule}")
    train("--recipe", "recipe.yaml", "--steps", 4, "--eval-every", 1)
    assert [row["lr"] for row in metrics()] == [4e-3, 4e-3, 2e-3, 1e-3]


def test_a_run_that_keeps_diverging_rolls_back_and_then_stops(cli, train):
    options = "--steps", 30, "--set", "optimizer.lr=1e30", "--roll-back", 1
    code, _, err = cli("train", *SMALL, *options)
    said = " ".join(err.split())
    assert (code, said.count("rolled back to checkpoint-0")) == (1, 1)
    assert "has rolled back 1 time(s) already" in said
    assert [row["step"] for row in metrics()] == list(range(1, len(metrics()) + 1))


def test_a_full_disk_is_named_and_the_run_goes_on_later(cli, train, monkeypatch):
    train("--steps", 2)
    real_open = Path.open

    def full(path, mode="r", *rest, **options):
        if path.suffix == ".safetensors" and mode == "xb":
            return real_open(Path("/dev/full"), "wb")
        return real_open(path, mode, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        code, _, err = cli("train", *SMALL, "--steps", 4, "--keep", 1)
    assert code == 1
    assert "checkpoint-4: No space left on device" in err
    assert "resumed from step 2" in train("--steps", 4)[1]
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4]
