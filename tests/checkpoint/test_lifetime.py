"""When to save, who may write, and what a checkpoint tells of its run."""

import gc
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from support import TinyModel, assert_same_bits, llama, python, train

import stepwell
from stepwell import Best, CheckpointError, Checkpoints, Stepper, StepwellWarning


def loop(make, total=10):
    """Three micro-batches an epoch, and two a step. Gives the first step, and those saved."""
    model = TinyModel()
    stepper = Stepper(model, {"schedule": {"total_steps": total}}, batches_per_epoch=3)
    saved = []
    with make({"model": model, "stepper": stepper}) as checkpoints:
        start = checkpoints.resume()
        while not stepper.done:
            for batch in stepper.accumulate(torch.randint(16, (2, 5)), weight=len):
                stepper.backward(model(batch))
            step = stepper.step().step
            if checkpoints.save_if_due(step, {"eval_loss": abs(step - 4)}):
                saved.append(step)
    return start, saved


@pytest.mark.parametrize(
    ("options", "saved", "kept"),
    [
        ({"every": 4}, [4, 8, 10], [4, 8, 10]),
        ({"every_epochs": 1, "keep": 1}, [2, 3, 5, 6, 8, 9, 10], [10]),
        ({"every_epochs": 2, "at_end": False}, [3, 6, 9], [3, 6, 9]),
        ({"every": 1, "keep": 2, "keep_every": 4}, list(range(1, 11)), [4, 8, 9, 10]),
        ({"every_seconds": 1e6}, [10], [10]),
    ],
)
def test_when_to_save_and_what_to_keep(tmp_path, on_disk, options, saved, kept):
    assert loop(lambda state: Checkpoints(tmp_path, state, **options)) == (0, saved)
    assert set(on_disk()) == {f"checkpoint-{step}" for step in kept}


def test_the_clock_starts_again_after_a_save(new_run, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    checkpoints = new_run(every_seconds=25).checkpoints
    assert [now[0] for now[0] in range(10, 99, 10) if checkpoints.save_if_due(now[0])] == [
        30,
        60,
        90,
    ]


def test_signals_save_at_the_next_step_and_sigterm_then_exits(new_run, on_disk):
    gc.collect()  # a Checkpoints that an earlier test left open would still be watching
    before, run = signal.getsignal(signal.SIGTERM), new_run(on_signal=True, background=True)
    with run.checkpoints as checkpoints:
        signal.raise_signal(signal.SIGUSR1)
        assert on_disk() == []
        assert [bool(checkpoints.save_if_due(step)) for step in (1, 2)] == [True, False]
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            checkpoints.save_if_due(3)
        assert on_disk() == ["checkpoint-1", "checkpoint-3"]
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.filterwarnings("ignore:the recipe has changed")
def test_transformers_arguments_say_when_to_save_and_the_trainer_state_reads_back(
    tmp_path, on_disk
):
    arguments = transformers.TrainingArguments(
        tmp_path, save_steps=0.15, save_total_limit=1, metric_for_best_model="loss"
    )
    assert loop(lambda state: Checkpoints.from_arguments(arguments, state), 5) == (
        0,
        [1, 2, 3, 4, 5],
    )
    assert loop(lambda state: Checkpoints.from_arguments(arguments, state), 9) == (5, [6, 8, 9])
    assert on_disk() == ["checkpoint-4", "checkpoint-9"]
    state = transformers.TrainerState.load_from_json(tmp_path / "checkpoint-9/trainer_state.json")
    assert (state.global_step, state.epoch, state.num_input_tokens_seen) == (9, 6, 90)
    assert (state.best_metric, state.best_model_checkpoint) == (0, "checkpoint-4")
    assert [row["step"] for row in state.log_history] == [1, 2, 3, 4, 5, 6, 8, 9]


def test_arguments_say_where_to_start(tmp_path):
    def run(name, total=6, **keys):
        keys = {"output_dir": tmp_path / name, "save_strategy": "EPOCH", **keys}
        return loop(lambda state: Checkpoints.from_arguments(keys, state), total)[0]

    source = str(tmp_path / "a/checkpoint-3")
    assert run("a") == 0
    assert [run("b", resume_from_checkpoint=source) for _ in range(2)] == [3, 6]
    assert [run("c", init_from_checkpoint=source) for _ in range(2)] == [0, 6]
    with pytest.raises(CheckpointError, match="overwrite=True"):
        run("c", resume_from_checkpoint=False)
    assert run("c", resume_from_checkpoint="true", overwrite_output_dir=True) == 6
    assert run("c", overwrite_output_dir=True) == 6
    assert run("a", overwrite_output_dir=True, init_from_checkpoint=source) == 6
    with pytest.raises(CheckpointError, match="save_strategy is 'often'"):
        run("d", save_strategy="often")


def test_an_overwrite_clears_our_checkpoints_and_stale_user_state_only(new_run, tmp_path, on_disk):
    new_run().save_at(500, 600)
    (tmp_path / "checkpoint-700").mkdir()
    for name in ("controller_state.json", "notes.txt"):
        (tmp_path / name).write_text("{}")
    run = new_run(overwrite=True, keep=3)
    with pytest.warns(StepwellWarning, match="checkpoint-700 is not stepwell's"):
        assert run.checkpoints.resume() == 0
    run.save_at(1)
    assert on_disk() == ["checkpoint-1", "checkpoint-700.set-aside-1", "notes.txt"]
    assert run.checkpoints.resume() == 1


HOLDER = """
import os, sys, time, stepwell
checkpoints = stepwell.Checkpoints(sys.argv[1], {})
checkpoints.save_if_due(1)
if not os.fork():  # as a data loader's worker, which outlives the run
    sys.stdin.read()
    os._exit(0)
print(flush=True)
time.sleep(300)
"""


def test_a_live_writer_keeps_others_out_and_a_dead_ones_leftovers_go(new_run, tmp_path, on_disk):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        try:
            holder.stdout.readline()
            (tmp_path / ".checkpoint-9.staging-0123abcd").mkdir()
            with pytest.raises(CheckpointError, match="another process is saving"):
                new_run().save_at(1)
        finally:
            holder.kill()
        holder.wait()
        new_run().save_at(1)
    assert on_disk() == ["checkpoint-1"]


def test_an_open_block_keeps_this_process_out_too(new_run):
    second = new_run()
    with new_run().save_at(1).checkpoints:
        second.checkpoints.resume()
        with pytest.raises(CheckpointError, match="another Checkpoints is saving"):
            second.save_at(2)
    second.save_at(2)


def test_background_saves_reuse_their_buffers_and_a_rollback_needs_no_second_copy(tmp_path):
    printed = python(
        """
        import sys, torch, stepwell
        from support import memory_bytes, reset_peak_memory
        model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(4)))
        stepper = stepwell.Stepper(model, {"optimizer": {"backend": "reference"}})
        stepper.backward(model(torch.ones(2000)).sum())
        stepper.step()
        state = {"model": model, "stepper": stepper}
        checkpoints = stepwell.Checkpoints(sys.argv[1], state, background=True, keep=1)
        checkpoints.save(1)
        checkpoints.wait()
        for work in (lambda: checkpoints.save(2), checkpoints.resume):
            reset_peak_memory()
            before = memory_bytes("VmRSS")
            work()
            print((memory_bytes("VmHWM") - before) / 192e6)
        """,
        tmp_path,
    )
    assert max(map(float, printed.split())) < 0.1


def test_a_weight_can_be_offloaded_after_a_save_and_a_resume_but_not_during_one(new_run):
    run = new_run().save_at(1)
    run.checkpoints.resume()
    name, weight = next(run.model.named_parameters())
    weight.untyped_storage().resize_(0)
    for work in (lambda: run.checkpoints.save(2), run.checkpoints.resume):
        with pytest.raises(CheckpointError, match=f"{name}.* has no memory"):
            work()


def lora(seed, adapter_seed=0):
    import peft

    base = llama(seed)
    torch.manual_seed(adapter_seed)
    options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def test_a_lora_run_is_saved_as_an_adapter_that_peft_opens(tmp_path):
    import peft

    model, tokens = lora(seed=0), torch.arange(9)[None]
    folder = Checkpoints(tmp_path / "run", {"model": torch.compile(model, backend="eager")}).save(1)
    assert [path.name for path in folder.glob("*model*")] == ["adapter_model.safetensors"]
    stepwell.export_checkpoint(folder, tmp_path / "export")
    for path in (folder, tmp_path / "export"):
        opened = peft.PeftModel.from_pretrained(llama(0), path)
        assert_same_bits(opened(tokens).logits, model(tokens).logits)
    model.save_pretrained(tmp_path / "pefts")
    for path in (folder, tmp_path / "pefts"):
        other = lora(seed=0, adapter_seed=1)
        Checkpoints(tmp_path / "new", {"model": other}).resume(path, weights_only=True)
        assert_same_bits(dict(other.state_dict()), dict(model.state_dict()))
    with pytest.raises(CheckpointError, match=r"another base.*embed_tokens"):
        Checkpoints(tmp_path / "run", {"model": lora(seed=1)}).resume()


def test_trainable_only_follows_the_trained_part_and_detects_a_wrong_base(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        base = torch.nn.Linear(3200, 3200).requires_grad_(False)
        return torch.nn.ModuleDict(
            {"base": base, "down": torch.nn.Linear(3200, 2), "norm": torch.nn.BatchNorm1d(2)}
        )

    saved, right = build(0), build(0)
    saved.norm(saved.down(torch.randn(3, 3200)))
    torch.nn.init.normal_(saved.down.weight)
    folder = Checkpoints(tmp_path, {"model": saved}, trainable_only=True).save(1)
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 60_000
    Checkpoints(tmp_path, {"model": right}).resume()
    assert_same_bits(right.state_dict(), saved.state_dict())
    right.base.weight[7, 7] += 1
    with pytest.raises(CheckpointError, match=r"frozen base.weight differ"):
        Checkpoints(tmp_path, {"model": right}).resume()


def test_the_log_history_goes_on_after_a_resume(new_run, tmp_path):
    first = new_run(keep_best=Best("loss"))
    first.checkpoints.log(1, {"loss": float("nan")})
    first.save_at(2, metrics={"loss": 3})
    second = new_run()
    second.checkpoints.resume()
    assert second.checkpoints.log_history == [{"loss": None, "step": 1}, {"loss": 3, "step": 2}]


def test_a_changed_recipe_applies_in_full_and_keeps_the_moments(tmp_path):
    def run(**optimizer):
        recipe = {"optimizer": optimizer, "groups": [{"match": "embed*", "lr_scale": 2}]}
        stepper = Stepper(model := TinyModel(), recipe)
        return stepper, Checkpoints(tmp_path, {"model": model, "stepper": stepper})

    (before, saver), (after, loader) = run(lr=1e-3), run(lr=1e-4, betas=[0.5, 0.6])
    train(before, 10)
    saver.save(10)
    with pytest.warns(StepwellWarning, match=r"optimizer.lr: 0.001 -> 0.0001; optimizer.betas"):
        loader.resume()
    groups = after.optimizer.param_groups
    assert [(g["lr"], g["betas"][0]) for g in groups] == [(2e-4, 0.5), (1e-4, 0.5), (1e-4, 0.5)]
    assert_same_bits(*(each.state_dict()["optimizer"]["state"] for each in (after, before)))
