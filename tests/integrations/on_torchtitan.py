"""On each of two ranks: scenarios in torchtitan's own `Trainer`, or a job that gets a signal."""

import json
import os
import signal
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from integrations.titan_job import STEPS
from ranks import run_scenarios
from torchtitan import train as entry_point
from torchtitan.components import optim
from torchtitan.config import ConfigLoader
from torchtitan.trainer import Trainer

import stepwell

SWITCH = "stepwell.integrations.torchtitan.switch"
EXACT, ROUNDING = {"rtol": 0, "atol": 0}, {"rtol": 0, "atol": 2e-5}
TO_HF = {"initial_load_model_only": False, "last_save_in_hf": True}
LOW_BITS = {"recipe": {"optimizer": {"state_bits": 8}}, "checkpoints": {"background": True}}


def command_line(folder, options):
    switch = [] if options is None else ["--override", f"{SWITCH}={json.dumps(options)}"]
    return [
        "--module",
        "integrations.titan_job",
        "--config",
        "job",
        "--output-dir",
        folder,
        *switch,
    ]


def build(folder, options=None, edit=lambda config: None, **checkpointer):
    """With no `options`, the stock trainer."""
    config = ConfigLoader().load(command_line(folder, options))
    for name, value in checkpointer.items():
        setattr(config.checkpointer, name, value)
    edit(config)
    return closing(config.build())


def result_of(trainer):
    engine = trainer.engine
    tensors = {n: t for part in engine.model_parts for n, t in part.state_dict().items()}
    tensors |= {n: t for n, t in engine.optim.ema.state_dict().items() if torch.is_tensor(t)}
    local = {name: tensor.to_local().clone() for name, tensor in tensors.items()}
    return local | {name: torch.tensor(count) for name, count in engine.state_dict().items()}


def train(folder, options=None, *, until=STEPS, **changes):
    with build(folder, options, **changes) as trainer:
        trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < until
        trainer.train()
        result = result_of(trainer)
    dist.barrier()
    return result


def loaded(folder, options=None, **changes):
    return train(folder, options, until=0, **changes)


def names_in(folder):
    return sorted(path.name for path in Path(folder, "checkpoint").glob("*-[0-9]"))


def path_of(folder, name):
    return str(Path(folder, "checkpoint", name).absolute())


def taking_over():
    return pytest.warns(stepwell.StepwellWarning, match="does not hold this rank's generators$")


def agrees_with_the_stock_trainer():
    torch.testing.assert_close(train("ours", {}), train("stock"), **ROUNDING)
    assert names_in("ours") == [*(f"checkpoint-{step}" for step in (2, 4, 6, 8)), "step-8"]


def takes_a_running_job_over():
    stopped = train("switched", until=4)
    if dist.get_rank() == 0:  # as a kill leaves it
        Path("switched/checkpoint/step-6").mkdir()
        Path("switched/checkpoint/step-6/__0_0.distcp").touch()
    dist.barrier()
    with taking_over(), pytest.warns(stepwell.StepwellWarning, match="from step-4 instead"):
        torch.testing.assert_close(loaded("switched", {}), stopped, **EXACT)
        train("switched", {}, until=5)
    torch.testing.assert_close(train("switched", {}), train("unswitched"), **ROUNDING)


def takes_moments_only_into_adam():
    train("to_lion", until=2)
    with pytest.raises(stepwell.CheckpointError, match="not what Lion keeps"):
        train("to_lion", {"recipe": {"optimizer": {"name": "lion"}}})
    with taking_over():
        assert train("to_lion", LOW_BITS, until=3)["step"] == 3


def resumes_muon_exactly():
    options = {"recipe": {"optimizer": {"name": "muon"}}, "checkpoints": {"every": 3, "keep": 1}}
    train("muon", options, until=3, last_save_model_only=False)
    resumed = train("muon", options, last_save_model_only=False)
    torch.testing.assert_close(resumed, train("whole_muon", options), **EXACT)
    assert names_in("muon") == ["checkpoint-8"]


def obeys_the_jobs_checkpointer():
    third = train("first", {}, until=3, enable_first_step_checkpoint=True, interval=3)
    assert names_in("first") == ["checkpoint-1", "checkpoint-3"]
    assert loaded("first", {}, load_step=1)["step"] == 1
    train("first", {}, until=6, load_only=True)
    assert names_in("first") == ["checkpoint-1", "checkpoint-3"]

    path = path_of("first", "checkpoint-3")
    branch = loaded("branch", {}, initial_load_path=path, initial_load_model_only=False)
    torch.testing.assert_close(branch, third, **EXACT)
    with pytest.warns(stepwell.StepwellWarning, match="also holds 'ema'"):
        restarted = loaded("first", {}, exclude_from_loading=["ema"])
    assert torch.equal(restarted["state.norm.weight.ema_params.decay_0p9"], third["norm.weight"])


def starts_from_weights():
    last = train("source", {})
    train("published", {}, initial_load_path=path_of("source", "checkpoint-6"), **TO_HF)
    for folder, name in [("source", "checkpoint-8"), ("source", "step-8"), ("published", "step-8")]:
        path, in_hf = path_of(folder, name), folder == "published"
        start = loaded("started", {}, initial_load_path=path, initial_load_in_hf=in_hf)
        assert start["step"] == 0
        assert torch.equal(start["norm.weight"], last["norm.weight"])
        assert torch.equal(start["state.norm.weight.ema_params.decay_0p9"], last["norm.weight"])

    again = loaded(
        "source",
        {"checkpoints": {"overwrite": True}},
        initial_load_path=path_of("source", "step-8"),
    )
    assert again["step"] == 0
    assert torch.equal(again["norm.weight"], last["norm.weight"])

    with build("seeded", {}) as trainer, torch.no_grad():
        trainer.engine.model_parts[0].norm.weight.fill_(3)
        trainer.engine.save_checkpoint(last_step=True)
    assert names_in("seeded") == ["step-0"]
    assert loaded("seeded", {})["norm.weight"].eq(3).all()


def saves_for_a_job_without_a_checkpointer():
    def remove(config):
        config.checkpointer = None

    train("none", {}, until=2, edit=remove)
    assert not names_in("none")
    train("none", {"checkpoints": {"every": 1}}, until=2, edit=remove)
    assert names_in("none") == ["checkpoint-1", "checkpoint-2"]


def skips_rolls_back_and_logs():
    options = {"recipe": {"monitor": {"every": 1}}, "checkpoints": {"roll_back": {"after": 2}}}
    with build("spoiled", options) as trainer:
        engine = trainer.engine

        def spoil(*_):  # a hook on the container, as MoE models have
            if engine.num_completed_steps in (3, 4):
                engine.model_parts[0].norm.weight.grad.fill_(torch.nan)

        engine.optim.optimizers.register_step_pre_hook(spoil)
        with pytest.warns(stepwell.StepwellWarning) as told:
            trainer.train()
        assert any("rolled back to checkpoint-2" in str(each.message) for each in told)
        assert all(each.isfinite().all() for each in result_of(trainer).values())
    dist.barrier()
    assert "layers.0" in Path("spoiled/checkpoint/metrics.jsonl").read_text()


def saves_nothing_after_an_error():
    def fail(*_):
        raise OSError("the data is gone")

    with pytest.raises(OSError, match="gone"), build("failed", {}) as trainer:
        trainer.engine.step_profiler = fail
        trainer.train()
    assert not names_in("failed")


def pipeline_of_four_stages():
    """torch 2.13 cannot run torchtitan's schedule, so each gradient is a function of its weight."""

    def run(folder, options=None, until=STEPS):
        def split(config):
            del config.optim.optimizer.optimizers[0]  # its pattern misses the first stage
            config.parallelism.pipeline_parallel_degree = 2
            config.parallelism.num_pp_microbatches = 2
            config.parallelism.pipeline_parallel_schedule = "Interleaved1F1B"

        with build(folder, options, split) as trainer:
            engine = trainer.engine
            assert len(engine.model_parts) == 2
            engine.load_checkpoint()
            while engine.num_completed_steps < until:
                for param in engine.optim.parameters:
                    param.grad = (param.detach() * (engine.num_completed_steps + 9)).cos()
                engine.loss = torch.zeros(())
                norm = engine.optim_step()
                engine.save_checkpoint()
            return result_of(trainer) | {"norm": norm.float().log()}

    stock, ours = run("stock_stages"), run("our_stages", {})
    torch.testing.assert_close(ours, stock, **ROUNDING)
    run("resumed_stages", {}, until=3)
    torch.testing.assert_close(run("resumed_stages", {}), ours, **EXACT)
    run("switched_stages", until=4)
    with taking_over():
        torch.testing.assert_close(run("switched_stages", {}), stock, **ROUNDING)


def refuses_what_it_cannot_honour():
    def mixed(config):
        config.optim.optimizer.optimizers[0] = optim.Adam.Config(pattern="norm")

    def captured(config):
        config.optim.enable_cuda_graph, config.training.disable_cuda_graphs = True, False

    def clipped_otherwise(config):
        config.optim.gradient_clipper = optim.EMA.Config(decays=[0.5])

    for message, options, changes in [
        ("name one in a recipe", {}, {"edit": mixed}),
        ("enable_cuda_graph", {}, {"edit": captured}),
        ("gradient_clipper", {}, {"edit": clipped_otherwise}),
        ("keep_every", {}, {"purge_exempt": object()}),
        ("dataloader", {}, {"exclude_from_loading": ["data_loader"]}),
        ("optim.lr_scheduler", {"recipe": {"schedule": {"name": "constant"}}}, {}),
        ("background", {"checkpoints": {"backgrond": True}}, {}),
    ]:
        with pytest.raises(stepwell.StepwellError, match=message):
            build("refused", options, **changes)


def ends_as_an_unbroken_run():
    """After the launches that got a signal."""
    resumed = train("signalled", LOW_BITS)
    torch.testing.assert_close(resumed, train("unbroken", LOW_BITS), **EXACT)


def run_until_signal(name, step):
    """SIGKILL comes to both ranks while a save is under way, and SIGTERM to one within a step."""
    train_step = Trainer.train_step

    def signalled(trainer, batches):
        is_for_this_rank = name == "SIGKILL" or dist.get_rank() == 1
        if trainer.engine.num_completed_steps == step and is_for_this_rank:
            os.kill(os.getpid(), signal.Signals[name])
        train_step(trainer, batches)

    Trainer.train_step, sys.argv[1:] = signalled, command_line("signalled", LOW_BITS)
    warnings.simplefilter("ignore", stepwell.StepwellWarning)
    entry_point.main()


def run_all():
    dist.init_process_group("gloo")
    scenarios = [
        ends_as_an_unbroken_run,
        agrees_with_the_stock_trainer,
        takes_a_running_job_over,
        takes_moments_only_into_adam,
        resumes_muon_exactly,
        obeys_the_jobs_checkpointer,
        starts_from_weights,
        saves_for_a_job_without_a_checkpointer,
        skips_rolls_back_and_logs,
        saves_nothing_after_an_error,
        pipeline_of_four_stages,
        refuses_what_it_cannot_honour,
    ]
    run_scenarios({each.__name__: each for each in scenarios})
