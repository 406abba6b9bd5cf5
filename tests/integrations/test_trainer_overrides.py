"""What subclasses override and callbacks write, under `TrainerMixin`."""

import ast
import gc
import inspect
import json
from pathlib import Path

import pytest
import stores
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from trainer_runs import lora, steps_in, trained, trainer, weights

import stepwell
from stepwell.integrations import trl
from stepwell.integrations.transformers import Trainer, TrainerMixin

SHORT = {"max_steps": 3, "save_steps": 1, "save_total_limit": 2}


@pytest.fixture(scope="module", autouse=True)
def _frozen():
    gc.freeze()  # the Trainer collects garbage several times a run
    yield
    gc.unfreeze()


def mixed(kind):
    return type("Ours", (TrainerMixin, kind), {})


class DecaysNorms(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if "norm" in name]


class TrainsItsLoss(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def compute_loss(self, *args, **kwargs):
        if type(self) is TrainsItsLoss:  # the stock Trainer would add to it for ever
            self.scale.grad = None
        return super().compute_loss(*args, **kwargs) * self.scale

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        kind, options = super().get_optimizer_cls_and_kwargs(args, model)
        first, *others = model.parameters()
        groups = [{"params": others[1:]}, {"params": [first, self.scale], "lr": 0.03}]
        return kind, options | {"optimizer_dict": groups, "weight_decay": 0.2}


@pytest.mark.parametrize("kind", [DecaysNorms, TrainsItsLoss])
def test_a_subclasss_choice_of_parameters_and_options_holds(tmp_path, kind):
    def state(run):
        return weights(run) | {"scale": vars(run).get("scale", torch.ones(1)).detach()}

    stock = trained(kind, tmp_path / "stock", None, {"save_strategy": "no"})
    run = trained(mixed(kind), tmp_path / "a")
    assert type(run.optimizer.optimizer) is stepwell.AdamW
    torch.testing.assert_close(state(run), state(stock), rtol=0, atol=2e-5)
    resumed = trained(mixed(kind), tmp_path / "b", start=tmp_path / "a/checkpoint-3")
    assert_same_bits(state(resumed), state(run))


class Loads(transformers.Trainer):
    def _load_from_checkpoint(self, folder, model=None):
        self.found = Path(folder, "head/note.json").read_text()


class AddsAFile(Loads):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "head").mkdir()
        Path(output_dir, "head/note.json").write_text(str(self.state.global_step))


class WritesOtherWeights(AddsAFile):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {"lm_head.weight": torch.zeros(1)})


class ExtendsTheOptimizer(Loads):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, "head").mkdir()
        Path(output_dir, "head/note.json").write_text(str(self.state.global_step))

    def _load_optimizer_and_scheduler(self, checkpoint):
        pass


class WritesAround(Loads):
    def _save_checkpoint(self, model, trial):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / "head").mkdir(parents=True)
        (folder / "head/note.json").write_text(str(self.state.global_step))
        super()._save_checkpoint(model, trial)
        (folder / "after.txt").write_text("after")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return weights(trained(Trainer, tmp_path_factory.mktemp("unbroken"), None, SHORT))


@pytest.mark.parametrize("kind", [AddsAFile, WritesOtherWeights, ExtendsTheOptimizer, WritesAround])
def test_what_an_override_writes_is_in_the_checkpoint(unbroken, tmp_path, kind):
    trained(mixed(kind), tmp_path / "a", None, SHORT)
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == [
        "checkpoint-2",
        "checkpoint-3",
    ]
    folder = tmp_path / "a/checkpoint-2"
    assert "head/note.json" in json.loads((folder / "manifest.json").read_text())["files"]
    assert (folder / "after.txt").exists() == (kind is WritesAround)
    assert (len(load_file(folder / "model.safetensors")) == 1) == (kind is WritesOtherWeights)
    assert (folder / "weights/displaced").exists() == (kind is WritesOtherWeights)
    resumed = trained(mixed(kind), tmp_path / "b", None, SHORT, start=folder)
    assert resumed.found == "2"
    assert_same_bits(weights(resumed), unbroken)


class Rewrites(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        model.save_pretrained(folder)
        save_file({"other": torch.ones(1)}, folder / "adapter_model.safetensors")
        (folder / "optimizer.pt").unlink(missing_ok=True)
        (folder / "mine.txt").write_text("mine")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.filterwarnings("ignore:each background save is waited for")
def test_a_callback_may_rewrite_a_checkpoint(tmp_path, background):
    options = {"callbacks": [Rewrites()], "checkpoints": {"background": background}}
    run = trained(Trainer, tmp_path / "a", lora(), SHORT, **options)
    assert len(list((tmp_path / "a").iterdir())) == 2
    folder = tmp_path / "a/checkpoint-2"
    assert (folder / "mine.txt").read_text() == "mine"
    assert list(load_file(folder / "adapter_model.safetensors")) == ["other"]
    assert not any(stepwell.verify_checkpoints(tmp_path / "a").values())
    resumed = trained(Trainer, tmp_path / "b", lora(), SHORT, start=folder)
    assert_same_bits(weights(resumed), weights(run))


def test_a_kill_within_a_callback_leaves_an_earlier_checkpoint(tmp_path):
    class Dies(Rewrites):
        def on_save(self, args, state, *rest, **options):
            super().on_save(args, state, *rest, **options)
            assert state.global_step < 2

    with pytest.raises(AssertionError):
        trained(Trainer, tmp_path, lora(), SHORT | {"save_total_limit": 1}, callbacks=[Dies()])
    with pytest.warns(stepwell.StepwellWarning, match="resuming from checkpoint-1|went on"):
        trained(Trainer, tmp_path, lora(), SHORT, start=True)
    assert (tmp_path / "checkpoint-3").exists()


@pytest.mark.slow
def test_overrides_and_callbacks_reach_a_bucket(unbroken, tmp_path):
    with stores.moto() as port:
        options = {"checkpoint_dir": stores.new_url(), "storage_options": stores.s3_options(port)}
        trained(mixed(WritesAround), tmp_path, None, SHORT, callbacks=[Rewrites()], **options)
        start = f"{options.pop('checkpoint_dir')}/checkpoint-2"

        class Reads(WritesAround):
            def _load_scaler(self, folder):
                self.more = [Path(folder, name).read_text() for name in ("after.txt", "mine.txt")]

        assert steps_in(tmp_path) == []
        resumed = trained(mixed(Reads), tmp_path, None, SHORT, start=start, **options)
    assert (resumed.found, resumed.more) == ("2", ["after", "mine"])
    assert_same_bits(weights(resumed), unbroken)


def test_extra_state_that_a_checkpoint_lacks_is_refused_or_restarted(tmp_path):
    class Distiller(Trainer):
        def extra_state(self):
            return {"teacher": torch.nn.Linear(1, 1)}

    trained(Trainer, tmp_path, None, {"max_steps": 1})
    with pytest.raises(stepwell.CheckpointError, match=r"restart=\['teacher'\]"):
        trained(Distiller, tmp_path, None, {"max_steps": 2}, start=True)
    trainer(Distiller, tmp_path, None, {"max_steps": 2}).train(True, restart=["teacher"])
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("kind", [Trainer, trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer])
def test_help_and_editors_show_the_arguments(kind):
    shown = inspect.signature(kind).parameters
    assert {"train_dataset", "recipe", "checkpoints"} <= shown.keys()
    written = next(
        n for n in ast.walk(ast.parse(inspect.getsource(kind))) if type(n) is ast.arguments
    )
    positional = [name for name, each in shown.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert [each.arg for each in written.args[1:]] == positional
