"""Frameworks that stepwell does not read, although their configs resemble some that it does."""

from collections.abc import Mapping
from typing import Any

from stepwell.dialects.base import present
from stepwell.errors import RecipeError, listing

WAY_OUT = (
    "write the optimizer, schedule and clip as a recipe, such as 'optimizer: {name: adamw, lr: "
    "3e-4}', or teach stepwell the framework with a subclass of stepwell.dialects.Dialect"
)

_MARKS = {
    "GPT-NeoX": ("pipe_parallel_size", "pipe-parallel-size", "no_weight_tying", "pos_emb"),
    "OLMo": ("optimizer.metrics_log_interval", "optimizer.decay_norm_and_bias"),
    "LLM Foundry or Composer": ("algorithms.gradient_clipping", "device_train_microbatch_size"),
    "open-instruct or an Accelerate script": (
        *("with_tracking", "use_slow_tokenizer", "dataset_mixer_list", "dataset_mix_dir"),
    ),
    "LitGPT or the Lightning CLI": ("optimizer.class_path", "train.lr_warmup_steps"),
    "nanotron": ("optimizer.learning_rate_scheduler", "optimizer.optimizer_factory"),
    "SimpleTuner": ("data_backend_config", "--data_backend_config"),
    "a diffusers script": ("adam_weight_decay",),
    "diffusion-pipe": ("micro_batch_size_per_gpu+pipeline_stages",),
    "ai-toolkit": ("job+config.process",),
    "NeMo RL": ("policy.dtensor_cfg", "policy.megatron_cfg"),
    "MMEngine": ("optim_wrapper", "param_scheduler"),
    "Megatron-LM": ("num_layers+train_iters", "num_layers+train_samples"),
}
"""Keys that only the framework has. Keys joined by + count only together."""


def refuse_unread(block: Mapping[str, Any]) -> None:
    for framework, marks in _MARKS.items():
        groups = (mark.split("+") for mark in marks)
        found = [key for keys in groups if len(present(keys, block)) == len(keys) for key in keys]
        if found:
            raise RecipeError(
                f"this is a config of {framework} (it has {listing(found, 3)}), which stepwell "
                f"does not read, and which has defaults of its own; {WAY_OUT}"
            )
    target = str(block.get("_target_", ""))
    if target.endswith("AutomodelOptimizerConfig"):
        raise RecipeError(f"stepwell does not read verl's Automodel back end; {WAY_OUT}")
