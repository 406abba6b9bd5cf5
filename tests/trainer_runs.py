"""Tiny runs of transformers' Trainer, and of ours."""

import os

import torch
import transformers
from support import llama

from stepwell.integrations.transformers import Trainer

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(140).view(20, 7) * 7 % 23]


def trainer(kind, folder, model=None, arguments=(), **options):
    settings = {"max_steps": 8, "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2}
    settings |= {"per_device_train_batch_size": 4, "save_steps": 3, "logging_steps": 1}
    settings |= {"max_grad_norm": 0.3, "use_cpu": True, "disable_tqdm": True, **dict(arguments)}
    model = model or llama(attention_dropout=0.2)
    given = transformers.TrainingArguments(folder, **settings)
    return kind(model, given, **{"train_dataset": DATA, "eval_dataset": DATA[:4], **options})


def trained(*args, start=None, **options):
    (run := trainer(*args, **options)).train(start)
    return run


def logged(run, key):
    return [row[key] for row in run.state.log_history if key in row]


def weights(run):
    return dict(run.model.state_dict())


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(lora_dropout=0.2, task_type="CAUSAL_LM"))


class Signal(transformers.TrainerCallback):
    """Sends this process a signal in the middle of a step."""

    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), self.number)


def signalled(folder, number, step):
    options = {"checkpoints": {"background": True}, "callbacks": [Signal(number, step)]}
    trained(Trainer, folder, start=True, **options)
