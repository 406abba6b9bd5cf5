import sys
import types

import pytest
import stores
import torch
import transformers
from support import TinyModel, assert_same_bits, llama
from trainer_runs import logged, lora, trainer, weights

import stepwell
from stepwell.checkpoint.stores import snapshot
from stepwell.compat.trainers import HOOKS
from stepwell.integrations.transformers import Trainer, TrainerMixin


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    run = trainer(transformers.Trainer, tmp_path_factory.mktemp("stock"))
    run.train()
    return run


def test_it_gives_the_stock_trainers_run_without_pickles(stock, tmp_path):
    run = trainer(Trainer, tmp_path)
    run.train()
    assert type(run.optimizer.optimizer) is stepwell.AdamW
    torch.testing.assert_close(weights(run), weights(stock), rtol=0, atol=1e-5)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(run, key) == pytest.approx(logged(stock, key), rel=1e-4)
    large = [path for path in tmp_path.rglob("*.*") if path.stat().st_size > 200]
    assert {path.suffix for path in large} == {".json", ".safetensors"}
    with pytest.raises(stepwell.CheckpointError, match="overwrite=True"):
        trainer(Trainer, tmp_path).train()
    trainer(Trainer, tmp_path, arguments={"max_steps": 1}).train(overwrite=True)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.parametrize("load", [dict, stepwell.load_recipe])
def test_a_recipe_without_an_optimizer_adds_to_the_arguments(stock, tmp_path, load):
    run = trainer(Trainer, tmp_path, recipe=load({"skip": {"spike_sigmas": 6}}))
    run.train()
    assert run.optimizer.param_groups[0]["spike_sigmas"] == 6
    torch.testing.assert_close(weights(run), weights(stock), rtol=0, atol=1e-5)


def test_a_recipe_without_a_rate_takes_the_one_that_the_arguments_set(tmp_path):
    recipe = {"optimizer": {"name": "sgd"}}
    (run := trainer(Trainer, tmp_path, arguments={"max_steps": 1}, recipe=recipe)).train()
    assert logged(run, "learning_rate") == [1e-2]


@pytest.mark.parametrize("optim", ["rmsprop", "adamw_bnb_8bit"])
def test_another_librarys_optimizer_has_masters_and_resumes_exactly(tmp_path, optim):
    if "bnb" in optim:
        pytest.importorskip("bitsandbytes")

    def run(name, start):
        made = trainer(
            Trainer, tmp_path / name, llama().bfloat16(), {"optim": optim, "max_steps": 5}
        )
        made.train(start)
        assert all("master_copy" in each for each in made.optimizer.state.values())
        return weights(made)

    assert_same_bits(run("a", None), run("b", str(tmp_path / "a/checkpoint-3")))


class Subclass(stepwell.SGD):
    pass


@pytest.mark.parametrize("clip", [{"norm": 0.01}, {"value": 0.001}])
def test_a_subclass_of_our_optimizer_is_clipped_too(tmp_path, monkeypatch, clip):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(Subclass=Subclass))

    def run(name):
        recipe = {"optimizer": {"name": name, "lr": 1.0}, "clip": clip}
        made = trainer(Trainer, tmp_path / name, arguments={"max_steps": 1}, recipe=recipe)
        made.train()
        return weights(made)

    assert_same_bits(run("mine.Subclass"), run("sgd"))


class Theirs(transformers.Trainer):
    def __init__(self, *args, note, **kwargs):
        super().__init__(*args, **kwargs)
        self.notes, self.teacher = [note], torch.nn.Linear(1, 1)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        self.notes.append(self.state.global_step)


@pytest.mark.parametrize(
    "bases", [(TrainerMixin, Theirs), (Theirs, TrainerMixin), (Theirs, Trainer), (Trainer, Theirs)]
)
def test_the_mixin_serves_any_subclass_in_any_order(tmp_path, bases):
    class Mine(*bases):
        def extra_state(self):
            return super().extra_state() | {"teacher": self.teacher}

    options = {"arguments": {"max_steps": 1}, "note": "a", "recipe": {"optimizer": {"name": "sgd"}}}
    first, second = (trainer(Mine, tmp_path, **options) for _ in range(2))
    second.teacher.bias.data += 1
    first.train()
    assert (first.notes, type(first.optimizer.optimizer)) == (["a", 1], stepwell.SGD)
    assert stepwell.inspect_checkpoints(tmp_path)[0].kind == "stepwell"
    second.train(True)
    assert second.teacher.bias == first.teacher.bias


def test_a_recipe_may_count_in_epochs_or_follow_the_evaluations(tmp_path):
    def rates(schedule, **arguments):
        recipe = {"optimizer": {"name": "sgd", "lr": 1e-3}, "schedule": schedule}
        arguments |= {"save_strategy": "no", "max_steps": 6}
        run = trainer(Trainer, tmp_path, arguments=arguments, recipe=recipe)
        run.train()
        return [1e3 * rate for rate in logged(run, "learning_rate")]

    assert rates({"warmup_epochs": 1}) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    plateau = {"name": "plateau", "factor": 0.5, "patience": 0, "threshold": 0.5}
    found = rates(plateau, eval_strategy="steps", eval_steps=2)
    assert found == pytest.approx([1, 1, 1, 1, 0.5, 0.5])
    with pytest.raises(stepwell.TrainingError, match="set eval_strategy"):
        rates(plateau)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_private_hook_that_has_gone_is_an_error(tmp_path, monkeypatch, hook):
    monkeypatch.delattr(transformers.Trainer, hook)
    with pytest.raises(stepwell.TrainingError, match=rf"no Trainer.{hook}\(.*pip install"):
        trainer(Trainer, tmp_path)


def test_it_goes_on_from_the_stock_trainers_checkpoint(stock, tmp_path):
    run = trainer(Trainer, tmp_path)
    run.train(f"{stock.args.output_dir}/checkpoint-3")
    torch.testing.assert_close(weights(run), weights(stock), rtol=0, atol=1e-5)


@pytest.mark.parametrize("build", [lambda: llama(attention_dropout=0.2).bfloat16(), lora])
def test_resuming_passes_over_damage_and_is_exact(tmp_path, build):
    recipe = {"optimizer": {"name": "lion", "lr": 1e-3}, "schedule": {"name": "sqrt"}}
    runs = [trainer(Trainer, tmp_path, build(), recipe=recipe) for _ in range(2)]
    runs[0].train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-8/state/optimizer.json").write_text("")
    with pytest.warns(stepwell.StepwellWarning, match="resuming from checkpoint-6|set-aside"):
        runs[1].train(resume_from_checkpoint=True)
    assert_same_bits(*map(weights, runs))
    assert logged(runs[1], "learning_rate") == [1e-3 * (1 - (k / 8) ** 0.5) for k in range(8)]


def test_the_best_checkpoint_is_kept_and_loaded_at_the_end(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True}
    run = trainer(Trainer, tmp_path, arguments=arguments | {"metric_for_best_model": "loss"})
    run.train()
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["1", "8"]
    assert run.evaluate()["eval_loss"] == run.state.best_metric


def test_the_best_checkpoint_in_a_bucket_survives_a_resume(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True}
    arguments |= {"metric_for_best_model": "loss"}
    with stores.moto() as port:
        options = {"checkpoint_dir": stores.new_url(), "storage_options": stores.s3_options(port)}
        for steps in (3, 4):
            run = trainer(Trainer, tmp_path, arguments=arguments | {"max_steps": steps}, **options)
            run.train(True)
    assert run.state.best_model_checkpoint == f"{options['checkpoint_dir']}/checkpoint-1"
    assert run.evaluate()["eval_loss"] == run.state.best_metric
    assert not list(tmp_path.iterdir())


def test_a_resume_from_a_bucket_fetches_once_and_passes_over_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "AHEAD", 0)  # a checkpoint under this size is fetched ahead
    with stores.moto() as port, stores.Proxy(port) as proxy:
        url = stores.new_url()
        options = {"checkpoint_dir": url, "storage_options": stores.s3_options(proxy.server_port)}

        def run():
            model, more = llama(vocab_size=8000), {"max_steps": 5, "save_steps": 4}
            made, proxy.fetched = trainer(Trainer, tmp_path, model, more, **options), 0
            made.train(True)
            return weights(made)

        expected = run()
        assert_same_bits(run(), expected)
        fetched = proxy.fetched
        found = stepwell.inspect_checkpoints(url, storage_options=options["storage_options"])
        assert fetched < 1.3 * found[-1].bytes
        stores.flip_a_bit(port, f"{url}/checkpoint-5", "optimizer.safetensors")
        with pytest.warns(stepwell.StepwellWarning, match="resuming from checkpoint-4|went on"):
            assert_same_bits(run(), expected)


def test_a_model_that_is_saved_to_a_bucket_has_its_subfolders(tmp_path):
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(), adapter_name="mine")
    with stores.moto() as port:
        url, options = stores.new_url(), {"storage_options": stores.s3_options(port)}
        trainer(Trainer, tmp_path, model, **options).save_model(url)
        assert stepwell.inspect_checkpoints(f"{url}/mine", **options)[0].elements


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_frozen_base_that_changes_before_the_first_save_is_saved(tmp_path, strategy):
    class Drifting(Trainer):
        def extra_state(self):
            return {"teacher": self.teacher}

        def training_step(self, *args):
            for model in (self.model, self.teacher):
                model.get_input_embeddings().weight.data += 1
            self.control.should_save = True
            return super().training_step(*args)

    def run(resume):
        made = trainer(Drifting, tmp_path, lora(), {"max_steps": 5, "save_strategy": strategy})
        made.teacher = lora()
        made.train(resume)
        return weights(made), dict(made.teacher.state_dict())

    assert_same_bits(run(False), run(True))


def test_inspect_shows_what_was_logged_at_the_checkpoints_step(tmp_path):
    run = trainer(Trainer, tmp_path, arguments={"max_steps": 1, "eval_strategy": "steps"})
    run.train()
    metrics = stepwell.inspect_checkpoints(tmp_path)[0].metrics
    assert [metrics["eval_loss"]] == logged(run, "eval_loss")
    assert "is_best" not in metrics


def test_our_optimizer_resumes_exactly_in_the_stock_trainer_with_peft(tmp_path):
    def run(checkpoint):
        kind = stepwell.AdamW, {"lr": 1e-2, "max_grad_norm": 0.3}
        made = trainer(
            transformers.Trainer,
            tmp_path,
            lora(),
            {"max_grad_norm": 0},
            optimizer_cls_and_kwargs=kind,
        )
        made.train(checkpoint)
        return weights(made)

    assert_same_bits(run(None), run(str(tmp_path / "checkpoint-3")))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_our_optimizer_and_schedule_resume_exactly_in_lightning(tmp_path):
    import lightning

    recipe = stepwell.load_recipe({"schedule": {"name": "cosine", "total_steps": 4}})

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = TinyModel(torch.bfloat16)

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            optimizer = stepwell.build_optimizer(self.model, recipe)
            return [optimizer], [stepwell.Scheduler(optimizer, recipe)]

    def fit(epochs, start=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        run = lightning.Trainer(max_epochs=epochs, accelerator="cpu", gradient_clip_val=1, **quiet)
        run.fit(module := Module(), torch.utils.data.DataLoader(range(16), 8), ckpt_path=start)
        run.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return [run.optimizers[0].master(param) for param in module.parameters()]

    fit(2)
    assert_same_bits(fit(4, tmp_path / "2.ckpt"), fit(4))
    stepwell.export_checkpoint(tmp_path / "4.ckpt", tmp_path / "out")
    assert stepwell.inspect_checkpoints(tmp_path / "out")[0].elements == {"bfloat16": 344}


def test_verl_can_build_ours_by_name():
    """It imports `optimizer_impl`, and calls the attribute `optimizer` with these arguments."""
    arguments = {"lr": 1e-3, "weight_decay": 0.01, "betas": (0.9, 0.999), "state_bits": 8}
    optimizer = vars(__import__("stepwell"))["AdamW"](TinyModel().parameters(), **arguments)
    assert arguments.items() <= optimizer.defaults.items()
