"""Checkpoints that the real libraries wrote. Those of several ranks are with the engines' tests."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from ranks import HERE, launch
from safetensors.torch import load_file, save_file
from support import EXPORT_PEAK, TinyModel, assert_same_bits, llama, python, train

import stepwell
from stepwell import CheckpointError, Checkpoints, Stepper, StepwellWarning, verify_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
TOKENS = torch.arange(16).view(2, 8)


def as_bin(model, folder, sharded=False, **options):
    folder.mkdir()
    state = dict(model.state_dict())
    state["model.norm.weight"] = torch.stack([state["model.norm.weight"]] * 2, 1)[:, 1]  # a view
    if not sharded:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, folder / file)
    return (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


WRITERS = {
    "safetensors": lambda model, folder: model.save_pretrained(folder),
    "sharded": lambda model, folder: model.save_pretrained(folder, max_shard_size=2000),
    "bin": as_bin,
    "sharded bin": lambda model, folder: as_bin(model, folder, sharded=True),
    "old bin": lambda model, folder: as_bin(model, folder, _use_new_zipfile_serialization=False),
    "dcp": lambda model, folder: dcp.save({"model": model, "step": 3}, checkpoint_id=folder),
    "flat dcp": lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_weights_are_taken_and_exported_bit_for_bit(tmp_path, kind, tied):
    model, other = (llama(seed, tie_word_embeddings=tied).bfloat16() for seed in (0, 1))
    WRITERS[kind](model, folder := tmp_path / "theirs")
    assert verify_checkpoints(folder, finite=True) == {folder: []}
    checkpoints = Checkpoints(tmp_path / "run", {"model": other})
    with pytest.raises(CheckpointError, match="weights_only=True"):
        checkpoints.resume(folder)
    checkpoints.resume(folder, weights_only=True)
    assert_same_bits(dict(other.state_dict()), dict(model.state_dict()))
    stepwell.export_checkpoint(folder, tmp_path / "out", max_shard_size=3000)
    model.config.save_pretrained(tmp_path / "out")
    opened = type(model).from_pretrained(tmp_path / "out", dtype="bfloat16")
    assert_same_bits(dict(opened.state_dict()), dict(model.state_dict()))


def flip_a_weight(path, model):
    raw, wanted = path.read_bytes(), model.lm_head.weight.detach().numpy().tobytes()
    path.write_bytes(raw.replace(wanted, wanted[:-4] + bytes([wanted[-4] ^ 1]) + wanted[-3:]))


@pytest.mark.parametrize(
    ("kind", "pattern", "damage"),
    [
        ("bin", "*.bin", flip_a_weight),
        ("dcp", "*.distcp", flip_a_weight),
        *(
            (kind, pattern, lambda path, _: os.truncate(path, path.stat().st_size - 30))
            for kind, pattern in [("bin", "*.bin"), ("safetensors", "model*"), ("dcp", "*.distcp")]
        ),
        ("dcp", ".metadata", lambda path, _: os.truncate(path, 99)),
        ("dcp", "*.distcp", lambda path, _: path.unlink()),
        ("sharded", "model-00002*", lambda path, _: path.unlink()),
        ("sharded", "*index.json", lambda path, _: path.unlink()),
        ("sharded bin", "*index.json", lambda path, _: path.write_text("[")),
    ],
)
def test_damage_is_named_and_refused(tmp_path, kind, pattern, damage):
    WRITERS[kind](model := llama(), folder := tmp_path / "theirs")
    damage(path := next(folder.glob(pattern)), model)
    assert str(path) in verify_checkpoints(folder)[folder][0]
    with pytest.raises(CheckpointError, match=path.name):
        Checkpoints(tmp_path / "run", {"model": model}).resume(folder, weights_only=True)
    with pytest.raises(CheckpointError, match=path.name):
        stepwell.export_checkpoint(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "..\\m", 7])
def test_no_name_in_an_index_leads_outside(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    assert "outside the checkpoint" in verify_checkpoints(tmp_path)[tmp_path][0]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "old.bin", ".metadata"])
def test_a_pickle_runs_no_code(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    if name == ".metadata":
        (tmp_path / name).write_bytes(pickle.dumps(Payload()))
    else:
        options = {"_use_new_zipfile_serialization": name != "old.bin"}
        torch.save({"w": torch.ones(1), "x": Payload()}, tmp_path / "pytorch_model.bin", **options)
    with pytest.raises(CheckpointError, match=r"allow-list|holds code"):
        stepwell.export_checkpoint(tmp_path, tmp_path / "out")
    assert not (tmp_path / "made").exists()


def test_placeholders_and_values_that_are_not_finite(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"scale": torch.tensor(torch.inf), "a.weight": torch.ones(2)}, file)
    assert verify_checkpoints(tmp_path) == {tmp_path: []}
    assert "not finite, in scale" in verify_checkpoints(tmp_path, finite=True)[tmp_path][0]
    save_file({"a.weight": torch.empty(0), "b.weight": torch.ones(2)}, file)
    assert f"{file} has zero-sized placeholders for a.weight" in verify_checkpoints(file)[file][0]
    with pytest.raises(CheckpointError, match="placeholders"):
        stepwell.export_checkpoint(tmp_path, tmp_path / "out")


class Controller:
    state = None

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Six steps of the stock Trainer, with dropout, on one batch."""
    folder, model = tmp_path_factory.mktemp("trainer"), llama(attention_dropout=0.3)
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, save_steps=3, learning_rate=1e-2, weight_decay=0.1, use_cpu=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 48
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return folder, arguments, model


def test_a_run_goes_on_from_the_trainers_folder_as_the_trainer_would(trained, tmp_path, on_disk):
    folder, arguments, expected = trained
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-6/optimizer.pt").unlink()  # as after a kill
    (tmp_path / "controller_state.json").write_text('{"beta": 0.5, "tau": 1.0}')
    torch.save({"scale": 8.0, "_growth_tracker": 5}, tmp_path / "checkpoint-3/scaler.pt")
    recipe = stepwell.load_recipe(arguments, overrides=["loss_scale.enabled=true"])
    stepper = Stepper(model := llama(1, attention_dropout=0.3), recipe)
    state = {"model": model, "stepper": stepper, "controller": Controller(), "data": Controller()}
    checkpoints = Checkpoints(tmp_path, state, keep=1)
    with pytest.warns(StepwellWarning) as warnings:
        assert checkpoints.resume() == 3
    assert "has no optimizer state; resuming from checkpoint-3" in str(warnings[0].message)
    assert "does not hold the state of 'data'" in str(warnings[1].message)
    assert state["controller"].state == {"beta": 0.5, "tau": 1, "tau_log": 0, "tau_entropy_ema": 1}
    while not stepper.done:
        batch = TOKENS[:1].expand(8, -1)
        stepper.backward(model(batch, labels=batch).loss)
        assert stepper.step().loss_scale == 8
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    with pytest.warns(StepwellWarning, match="set-aside"):
        checkpoints.save(6)
    assert {"checkpoint-3", "checkpoint-6", "checkpoint-6.set-aside-1"} <= set(on_disk())


def test_the_trainers_folders_are_described_and_pruned_only_on_request(trained, tmp_path, on_disk):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    found = stepwell.inspect_checkpoints(tmp_path)
    assert [(info.kind, info.step) for info in found] == [("trainer", 3), ("trainer", 6)]
    assert found[0].resumable == ["weights", "step", "moments", "schedule", "generators"]
    assert set(stepwell.prune_checkpoints(tmp_path, 1).values()) == {"not written by stepwell"}
    stepwell.prune_checkpoints(tmp_path, 1, foreign=True)
    assert on_disk() == ["checkpoint-6"]


@pytest.mark.parametrize("kind", [stepwell.AdamW, torch.optim.AdamW])
def test_a_bare_optimizer_and_scheduler_go_on_from_accelerate(tmp_path, kind):
    def build(kind, seed):
        model = TinyModel(dropout=0.2, seed=seed)
        groups = [
            [model.block[0].bias],
            [p for p in model.parameters() if p is not model.block[0].bias],
        ]
        optimizer = kind([{"params": params} for params in groups], lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def steps(model, optimizer, scheduler):
        for _ in range(2):
            model(torch.randint(16, (9,))).backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        return model.state_dict()

    accelerator = Accelerator(cpu=True)
    theirs = accelerator.prepare(*build(torch.optim.AdamW, 0))
    steps(*theirs)
    accelerator.save_state(tmp_path / "theirs")
    expected, ours = steps(*theirs), build(kind, 1)
    state = dict(zip(["model", "optimizer", "scheduler"], ours, strict=True))
    assert Checkpoints(tmp_path / "run", state).resume(tmp_path / "theirs") == 2
    torch.testing.assert_close(steps(*ours), expected)
    model = TinyModel()
    with pytest.raises(CheckpointError, match="cannot be matched"):
        Checkpoints(tmp_path / "run", {"model": model, "s": Stepper(model, {})}).resume(
            tmp_path / "theirs"
        )
    assert_same_bits(model.state_dict(), TinyModel().state_dict())


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"master_bits": 24}),
        (torch.float16, {}),
        (torch.bfloat16, {"name": "torch.optim.NAdam", "master_bits": 32}),
    ],
)
def test_our_export_comes_from_the_masters(tmp_path, dtype, optimizer):
    stepper = Stepper(
        model := TinyModel(dtype), {"optimizer": optimizer, "loss_scale": {"initial": 1}}
    )
    train(stepper, 3)
    Checkpoints(tmp_path / "run", {"model": model, "stepper": stepper}).save(3)
    params = dict(model.named_parameters(remove_duplicate=False))
    for wanted, value in ((None, torch.Tensor.detach), (torch.float32, stepper.optimizer.master)):
        (file,) = stepwell.export_checkpoint(tmp_path / "run", tmp_path / str(wanted), dtype=wanted)
        assert_same_bits(load_file(file), {name: value(param) for name, param in params.items()})
    with pytest.raises(CheckpointError, match="there already"):
        stepwell.export_checkpoint(tmp_path / "run", tmp_path / "None")


def test_an_export_streams(tmp_path):
    torch.save({f"w{i}": torch.ones(5000, 2500) for i in range(4)}, tmp_path / "pytorch_model.bin")
    assert int(python(EXPORT_PEAK, tmp_path, tmp_path / "out")) < 50e6


@pytest.mark.slow
def test_zero_3s_masters_take_the_weights_by_the_rank_within_its_group(tmp_path):
    torch.save(torch.nn.Linear(3, 5).state_dict(), tmp_path / "weights.pt")
    launch(2, HERE / "checkpoint/on_zero_groups.py", cwd=tmp_path)


def test_the_best_checkpoint_of_an_older_trainer_is_known_by_its_path(tmp_path):
    for step in (1, 2, 3):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        torch.save({"weight": torch.ones(1)}, folder / "pytorch_model.bin")
        (folder / "trainer_state.json").write_text('{"best_model_checkpoint": "a/checkpoint-1"}')
    verdicts = stepwell.prune_checkpoints(tmp_path, 1, foreign=True)
    assert list(verdicts.values()) == ["best", None, "newest"]


@pytest.mark.parametrize("written", ["7", "7.0", '"7"', '"seven"'])
def test_a_step_that_was_edited_by_hand_is_read_or_named(tmp_path, written):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "trainer_state.json").write_text(f'{{"global_step": {written}}}', "utf-8-sig")
    (info,) = stepwell.inspect_checkpoints(tmp_path)
    if "seven" in written:
        assert "global_step is 'seven', but should be a whole number" in info.problem
    else:
        assert info.step == 7
