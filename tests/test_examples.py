"""Each task page's script learns, and a run that was stopped ends with an unbroken run's bytes."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import stores
import torch
import transformers
from ranks import ENVIRONMENT, free_port, launch
from safetensors.torch import load_file
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell

EXAMPLES = Path(__file__).parents[1] / "examples"


class StoppedError(Exception):
    pass


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script in this process. `stop` ends it in that backward pass, as a crash would."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments, stop=None):
        passes, backward = itertools.count(1), torch.Tensor.backward

        def stopping(*args, **options):
            backward(*args, **options)
            if next(passes) == stop:
                raise StoppedError

        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", stopping)
            patch.setattr(sys, "argv", [name, *arguments])
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return next(passes) - 1

    return run


def tensors(checkpoint):
    """The weights, the optimizers' state and the generators."""
    files = sorted(Path(checkpoint).rglob("*.safetensors"))
    assert files
    return {str(file.relative_to(checkpoint)): file.read_bytes() for file in files}


def run_whole_and_in_parts(example, name, *, passes_a_step, steps, every, stops_after):
    """Each part is stopped in the step after one of `stops_after`, which must have been saved."""
    options = f"--steps={steps}", f"--save-every={every}"
    example(name, "--out=whole", *options)
    for start, end in itertools.pairwise([0, *stops_after]):
        with pytest.raises(StoppedError):
            example(name, "--out=parts", *options, stop=(end - start) * passes_a_step + 1)
        assert stepwell.inspect_checkpoints("parts")[-1].step == end
    assert 0 < example(name, "--out=parts", *options) <= (steps - end) * passes_a_step
    assert tensors(f"parts/checkpoint-{steps}") == tensors(f"whole/checkpoint-{steps}")
    return stepwell.inspect_checkpoints("whole")


def test_the_actor_and_the_critic(example):
    """An epoch has 4 rounds, so one resume is from the middle of an epoch, and one from an end."""
    saved = run_whole_and_in_parts(
        example, "actor_critic", passes_a_step=5, steps=24, every=6, stops_after=[6, 12]
    )
    assert saved[-1].metrics["reward"] > 0.5  # a guess earns 0.1
    (file,) = stepwell.export_checkpoint("parts", "critic", entry="critic", best=True)
    assert load_file(file)["4.weight"].shape == (1, 64)


def test_diffusion_with_an_ema(example):
    saved = run_whole_and_in_parts(
        example, "diffusion_ema", passes_a_step=1, steps=9, every=3, stops_after=[6]
    )
    assert saved[-1].metrics["ema_loss"] < saved[0].metrics["ema_loss"] < 1
    stepwell.export_checkpoint("parts", "final", ema=True)
    script = runpy.run_path(str(EXAMPLES / "diffusion_ema.py"))
    held_out = script["discs"](32, seed=1)
    for folder, metric in [("parts/checkpoint-9", "eval_loss"), ("final", "ema_loss")]:
        loss = script["evaluate"](diffusers.UNet2DModel.from_pretrained(folder), held_out)
        assert loss == pytest.approx(saved[-1].metrics[metric], rel=1e-5)


def test_lora_in_trl(example):
    run_whole_and_in_parts(example, "lora_trl", passes_a_step=2, steps=9, every=3, stops_after=[3])
    stepwell.export_checkpoint("parts", "served", merge_lora=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("served")
    ids = tokenizer("3 plus 4 is 7.", return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
        for folder in ("parts/base", "served")
    )
    assert after < before - 0.5


KILLED_IN_STEP_11 = """
import itertools, os, runpy, sys, torch
passes, backward = itertools.count(1), torch.Tensor.backward
torch.Tensor.backward = lambda *a, **k: os._exit(9) if next(passes) == 21 else backward(*a, **k)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_a_mixture_of_experts_with_muon(tmp_path):
    script = EXAMPLES / "moe_muon.py", "--steps=20"
    launch(2, *script, "--out=whole", cwd=tmp_path)
    killed = launch(2, "-c", KILLED_IN_STEP_11, *script, "--out=parts", cwd=tmp_path, check=False)
    assert 9 in dict(killed)
    (_, output), _ = launch(2, *script, "--out=parts", cwd=tmp_path)
    assert re.findall(r"step (\d+): loss", output) == ["20"]
    assert tensors(tmp_path / "parts/checkpoint-20") == tensors(tmp_path / "whole/checkpoint-20")

    stepwell.export_checkpoint(tmp_path / "parts", tmp_path / "final")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    ids = torch.tensor([list(b"the value of the expression is assigned to the name")])
    assert model(ids, labels=ids).loss < 4  # a guess costs 5.5


SCONTROL = """#!/bin/sh
if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi
"""
SRUN = f"""#!{sys.executable}
import os, signal, subprocess, sys
tasks = [
    subprocess.Popen(
        sys.argv[1:], stdout=subprocess.PIPE, text=True, start_new_session=True,
        env=os.environ | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank)),
    )
    for rank in range(int(os.environ["SLURM_NTASKS"]))
]
for line in tasks[0].stdout:
    print(line, end="")
    if line.startswith(os.environ["PREEMPT_AT"]):
        for task in tasks:
            os.killpg(task.pid, signal.SIGTERM)  # the loader's workers too
sys.exit(max([task.wait() for task in tasks]))
"""


@pytest.mark.slow
def test_a_slurm_job_is_preempted_and_goes_on_from_the_bucket(tmp_path):
    """The batch script itself runs, with two short programs in place of SLURM's."""
    for name, program in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(program)
        (tmp_path / name).chmod(0o755)

    def job(out, preempt_at="never"):
        env = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | ENVIRONMENT
        env |= {"PATH": f"{tmp_path}{os.pathsep}{env['PATH']}", "MASTER_PORT": str(free_port())}
        env |= {"SLURM_NTASKS": "2", "SLURM_JOB_ID": "7", "PREEMPT_AT": preempt_at}
        env |= {"AWS_ACCESS_KEY_ID": stores.KEY, "AWS_SECRET_ACCESS_KEY": stores.SECRET}
        env |= {"AWS_ENDPOINT": options["endpoint"], "AWS_REGION": options["region"]}
        command = ["bash", "examples/slurm_s3.sbatch", out, "--steps=60"]
        return subprocess.run(
            command, cwd=EXAMPLES.parent, env=env, capture_output=True, text=True, timeout=900
        )

    with stores.moto() as port:
        options, url = stores.s3_options(port), stores.new_url()
        first = job(url, preempt_at="step 20:")
        assert first.returncode == 143, first.stderr[-5000:]
        assert "scontrol requeue 7" in first.stdout
        (saved,) = stepwell.inspect_checkpoints(url, storage_options=options)
        assert 20 <= saved.step < 60
        second = job(url)
        assert second.returncode == 0, second.stderr[-5000:]
        assert "step 20:" not in second.stdout
        assert "requeue" not in second.stdout
        stepwell.export_checkpoint(url, tmp_path / "a", storage_options=options)
        assert job(tmp_path / "whole").returncode == 0
    stepwell.export_checkpoint(tmp_path / "whole", tmp_path / "b")
    assert tensors(tmp_path / "a") == tensors(tmp_path / "b")
    assert float(re.search(r"step 60: loss (\S+)", second.stdout)[1]) < 3.5


@pytest.mark.parametrize(
    "name", ["lora_trl", "actor_critic", "diffusion_ema", "moe_muon", "slurm_s3"]
)
def test_a_task_page_quotes_its_script(name):
    page = (EXAMPLES.parent / f"docs/{name.replace('_', '-')}.md").read_text(encoding="utf-8")
    script = " ".join((EXAMPLES / f"{name}.py").read_text(encoding="utf-8").split())
    excerpts = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    assert excerpts
    for excerpt in excerpts:
        assert " ".join(excerpt.split()) in script


def test_a_loader_that_joins_the_state_after_a_resume_starts_afresh_and_is_saved(tmp_path):
    def state_with(rows):
        return {"model": torch.nn.Linear(1, 1), "data": StatefulDataLoader(range(rows))}

    state = state_with(8)
    list(itertools.islice(state["data"], 6))
    stepwell.Checkpoints(tmp_path, state).save(6)

    state = state_with(4)
    loader = state.pop("data")
    with stepwell.Checkpoints(tmp_path, state) as checkpoints:
        with pytest.warns(stepwell.StepwellWarning, match="'data', which is not restored"):
            assert checkpoints.resume() == 6
        state["data"] = loader
        assert next(iter(loader)) == 0
        checkpoints.save(7)

    stepwell.Checkpoints(tmp_path, state := state_with(4)).resume()
    assert [int(row) for row in state["data"]] == [1, 2, 3]
