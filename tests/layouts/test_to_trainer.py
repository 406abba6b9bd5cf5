"""`export --to trainer`, against the unbroken run of transformers' own Trainer."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from models import Case, llama, marked
from support import TinyModel, train

import stepwell
from stepwell import CheckpointError, Checkpoints, export_checkpoint
from stepwell.integrations.transformers import Trainer

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6) * 7 % 31]
SETTINGS = {"max_steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2}
SETTINGS |= {"lr_scheduler_type": "cosine", "adam_epsilon": 1e-6}


def trained(kind, model, root, resume=None, data=DATA, **settings):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 3}
    arguments = transformers.TrainingArguments(
        str(root), per_device_train_batch_size=2, **quiet, **SETTINGS | settings
    )
    kind(model, arguments, train_dataset=data).train(resume and str(resume))
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


CASES = [*map(Case, ["gpt2", "experts"]), Case("dense", "lora"), Case("dense", "lora", added=True)]


@pytest.mark.parametrize("case", marked(CASES, "gpt2"))
def test_the_stock_trainer_ends_where_its_unbroken_run_does(published, tmp_path, case):
    """GPT-2 has dropout, tied weights, and norms that only their class gives away."""
    expected = trained(transformers.Trainer, case.build(published), tmp_path / "whole")
    trained(Trainer, case.build(published), tmp_path / "ours")
    out, limit = tmp_path / "out", 5000 if case.base == "experts" else 10**9
    export_checkpoint(tmp_path / "ours/checkpoint-3", out, to="trainer", max_shard_size=limit)
    resumed = trained(transformers.Trainer, case.build(published, 1), tmp_path / "theirs", out)
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)
    assert not any(stepwell.verify_checkpoints(out, finite=True).values())


@pytest.mark.parametrize("bare", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_loop_of_ones_own_hands_over_too(published, tmp_path, bare):
    case, data = Case("dense"), DATA[:1] * 16
    settings = {"weight_decay": 0.0 if bare else 0.1, "max_grad_norm": 0.0}
    expected = trained(
        transformers.Trainer, case.build(published), tmp_path, None, data, **settings
    )
    model, batch = case.build(published), {key: row[None] for key, row in DATA[0].items()}
    if bare:
        optimizer = stepwell.AdamW(model.parameters(), 1e-2, eps=1e-6, weight_decay=0)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6)
        state, steps = {"adam": optimizer, "rates": schedule}, [optimizer.step, schedule.step]
        backward, steps = torch.Tensor.backward, [*steps, optimizer.zero_grad]
    else:
        recipe = stepwell.load_recipe(SETTINGS | settings, dialect="transformers")
        state = {"stepper": (stepper := stepwell.Stepper(model, recipe))}
        backward, steps = stepper.backward, [stepper.step]
    for _ in range(3):
        backward(model(**batch).loss)
        for step in steps:
            step()
    Checkpoints(tmp_path / "ours", {"model": model, **state}).save(3)
    export_checkpoint(tmp_path / "ours", out := tmp_path / "out", to="trainer")
    model = case.build(published, 1)
    resumed = trained(transformers.Trainer, model, tmp_path / "theirs", out, data, **settings)
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_low_bit_moments_are_decoded(tmp_path, monkeypatch, bits):
    monkeypatch.setattr("stepwell.checkpoint.format.lazy._BLOCK", 7000)
    moments = {}
    for state_bits in (32, bits):
        model = TinyModel(width=128)
        train(
            stepper := stepwell.Stepper(
                model, {"optimizer": {"lr": 1e-3, "state_bits": state_bits}}
            ),
            1,
        )
        Checkpoints(root := tmp_path / str(state_bits), {"model": model, "stepper": stepper}).save(
            1
        )
        export_checkpoint(root, root / "out", to="trainer")
        moments[state_bits] = torch.load(root / "out/optimizer.pt")["state"][1]
    assert stepper.optimizer.state[model.block[0].weight]["exp_avg"].dtype != torch.float32
    for key, exact in moments[32].items():
        assert (moments[bits][key].dtype, moments[bits][key].shape) == (torch.float32, exact.shape)
        assert (moments[bits][key] - exact).norm() <= {16: 0.01, 8: 0.06, 4: 0.3}[
            bits
        ] * exact.norm()


def test_torch_cannot_take_low_bit_state_as_it_is_but_takes_the_torch_state_dict():
    """The manual warns of the first."""
    param = torch.nn.Parameter(torch.randn(128, 128))
    param.grad = torch.randn(128, 128)
    (ours := stepwell.AdamW([param], state_bits=8, backend="reference")).step()
    for state, is_finite in [(ours.torch_state_dict(), True), (ours.state_dict(), False)]:
        (theirs := torch.optim.AdamW([param])).load_state_dict(state)
        theirs.step()
        assert param.isfinite().all() == is_finite


def test_what_the_trainer_cannot_go_on_with_is_named(tmp_path):
    def export(name, recipe):
        train(stepper := stepwell.Stepper(model := TinyModel(), recipe), 1)
        Checkpoints(tmp_path / name, {"model": model, "stepper": stepper}).save(1)
        export_checkpoint(tmp_path / name, tmp_path / f"{name}-out", to="trainer")

    with pytest.raises(CheckpointError, match="trained with lion"):
        export("lion", {"optimizer": {"name": "lion", "lr": 1e-4}})
    with pytest.raises(CheckpointError, match="another initial_lr and lr"):
        export(
            "groups",
            {"optimizer": {"lr": 1e-3}, "groups": [{"match": ["embed.weight"], "lr_scale": 0.1}]},
        )
    Checkpoints(tmp_path / "bare", {"model": TinyModel()}).save(1)
    with pytest.raises(CheckpointError, match="no optimizer's state"):
        export_checkpoint(tmp_path / "bare", tmp_path / "out", to="trainer")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[1:], ids=str)
def test_our_trainer_goes_on_from_the_stock_trainers_experts_and_adapters(
    published, tmp_path, case
):
    expected = trained(transformers.Trainer, case.build(published), tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-6")
    resumed = trained(Trainer, case.build(published, 1), tmp_path, tmp_path / "checkpoint-3")
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def test_a_released_checkpoint_hands_over_and_loses_its_fsdp_class_name(tmp_path):
    """Release 0.1.0 wrote this from a one-rank FSDP2 Llama, after a step with gradients of 1."""
    export_checkpoint(Path(__file__).parent / "format-1-llama", tmp_path, to="trainer")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.architectures == [type(llama()).__name__]
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    optimizer = transformers.Trainer(model, arguments).create_optimizer()
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    for param in model.parameters():
        torch.testing.assert_close(optimizer.state[param]["exp_avg"], torch.full_like(param, 0.1))
