"""The examples and `stepwell train`, as their users launch them."""

import json
import os
import re
import subprocess
import sys

import pytest
import transformers
from ranks import ENVIRONMENT, HERE, free_port
from support import llama

pytestmark = pytest.mark.slow


def launched(folder, *arguments, launcher="torch.distributed.run"):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    if launcher != "torch.distributed.run":
        options = ["--num_processes=1", "--cpu"]
    result = subprocess.run(
        [sys.executable, "-m", launcher, *options, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **ENVIRONMENT},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        *((f"engines.py {name}", name) for name in ("ddp", "fsdp1", "fsdp2")),
        ("engines.py accelerate", "ddp"),
        ("engines.py zero", "deepspeed"),
        ("pipeline.py", "pipeline"),
    ],
)
def test_an_example_learns(tmp_path, command, engine):
    script, *arguments = command.split()
    out = launched(tmp_path, HERE.parent / "examples" / script, *arguments)
    assert float(re.search(rf"{engine}: step 30, loss (\S+)", out)[1]) < 0.05


def test_train_gives_one_result_on_every_engine(tmp_path):
    llama(vocab_size=256).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}. " for n in range(25)))
    shared = ["-m", "stepwell", "train", "--model=model", "--data=text.txt", "--seq-len=16"]
    shared += ["--steps=6", "--batch-size=3", "--set=optimizer.lr=1e-2", "--json"]

    def run(engine, accumulate, **options):
        more = f"--engine={engine}", f"--out={engine}", f"--accumulate={accumulate}"
        out = launched(tmp_path, *shared, *more, **options)
        (result,) = (json.loads(line) for line in out.splitlines() if line.startswith("{"))
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / result["checkpoint"])
        return result["eval_loss"], result["tokens_seen"], model.lm_head.weight.norm().item()

    expected = run("accelerate", 4, launcher="accelerate.commands.launch")
    for engine in ("auto", "fsdp2", "zero3"):
        assert run(engine, 2) == pytest.approx(expected, rel=1e-4), engine


TRAINER = """
import sys, torch, transformers
from support import assert_same_bits, llama
from stepwell.integrations.transformers import Trainer

def run(start):
    on_zero = sys.argv[1] == "zero"
    config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    arguments = transformers.TrainingArguments(
        "run", max_steps=5, save_steps=2, learning_rate=1e-2, optim="adamw_8bit",
        ddp_backend="gloo", use_cpu=not on_zero,
        deepspeed={**config, "zero_optimization": {"stage": 2}} if on_zero else None,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.arange(350).view(50, 7) * 7 % 23]
    trainer = Trainer(model := llama(attention_dropout=0.2), arguments, train_dataset=data)
    trainer.train(start)
    print(type(trainer.model_wrapped).__name__, torch.distributed.get_world_size())
    return dict(model.state_dict())

assert_same_bits(run(True), run("run/checkpoint-2"))
"""


@pytest.mark.parametrize(
    ("engine", "wrapper"), [("ddp", "DistributedDataParallel"), ("zero", "DeepSpeedEngine")]
)
def test_our_trainer_resumes_exactly_on_two_ranks(tmp_path, engine, wrapper):
    (tmp_path / "script.py").write_text(TRAINER)
    assert f"{wrapper} 2" in launched(tmp_path, "script.py", engine)
