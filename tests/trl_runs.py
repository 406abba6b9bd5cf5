"""Tiny TRL runs, for one process and for several ranks."""

from importlib import import_module

import datasets
import peft
import torch
import transformers
import trl
from support import llama
from tiny_base import WORDS

import stepwell.integrations.trl
from stepwell.integrations.transformers import TrainerMixin

TEXTS = [" ".join(WORDS[2 + (7 * n + 3 * k * k) % 22] for k in range(3 + n % 3)) for n in range(48)]
ENDINGS = [f" {text}" for text in TEXTS[16:]]
COLUMNS = {
    "SFT": {"text": TEXTS[:16]},
    "DPO": {"prompt": TEXTS[:16], "chosen": ENDINGS[:16], "rejected": ENDINGS[16:]},
    "KTO": {"prompt": TEXTS[:16], "completion": ENDINGS[:16], "label": [True, False] * 8},
    "GKD": {
        "messages": [[{"role": r, "content": t} for r in ("user", "assistant")] for t in TEXTS[:16]]
    },
}
COLUMNS |= dict.fromkeys(["Reward", "CPO", "ORPO"], COLUMNS["DPO"])
COLUMNS |= {method: {"prompt": TEXTS[:4]} for method in ("GRPO", "GMPO", "RLOO", "Distillation")}
OPTIONS = {"GRPO": {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}}
OPTIONS |= dict.fromkeys(["RLOO", "GMPO"], OPTIONS["GRPO"])
OPTIONS |= {"Distillation": {"max_completion_length": 4}, "GKD": {"max_new_tokens": 4}}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}


class KilledError(Exception):
    pass


class Kill(transformers.TrainerCallback):
    """Ends the run just after a step, before any checkpoint of it is saved."""

    def __init__(self, step, how=None):
        self.step, self.how = step, how

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.how:
                self.how()
            raise KilledError


def reward(completion_ids, **_):
    return [sum(ids) % 5 / 4 for ids in completion_ids]


def make(method, base, out, *, library=stepwell.integrations.trl, lora=False, more=(), **options):
    settings = {"max_steps": 7, "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"save_steps": 1, "logging_steps": 1, "max_grad_norm": 0.3, "use_cpu": True}
    settings |= {"disable_tqdm": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"report_to": [], **OPTIONS.get(method, {}), **dict(more)}
    if method == "SFT":
        settings["loss_type"] = "nll"
    if method in ("GRPO", "GMPO", "RLOO"):
        options["reward_funcs"] = reward
    if method in ("Distillation", "GKD"):
        options["teacher_model"] = llama(seed=1)
    if method in ("CPO", "ORPO", "GKD"):
        options["processing_class"] = tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    theirs = (
        trl
        if f"{method}Trainer" in dir(trl)
        else import_module(f"trl.experimental.{method.lower()}")
    )
    if lora:
        options["peft_config"] = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    arguments = getattr(theirs, f"{method}Config")(str(out), **settings)
    torch.manual_seed(0)
    data = datasets.Dataset.from_dict(COLUMNS[method])
    kind = getattr(library, name := f"{method}Trainer", None)
    kind = kind or type(name, (TrainerMixin, getattr(theirs, name)), {})
    return kind(model=base, args=arguments, train_dataset=data, **options)


def logged(run, key):
    return [row[key] for row in run.state.log_history if key in row]
