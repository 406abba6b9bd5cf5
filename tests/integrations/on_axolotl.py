"""`axolotl train` on a CPU rank. Its shims touch neither an update nor a checkpoint."""

import os
import signal
import warnings
from importlib import import_module

import accelerate
import transformers
from accelerate import DistributedType, PartialState

import stepwell

os.environ |= {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "1"}
for name in ("train", "common.datasets", "core.builders.rl", "core.training_args", "cli.config"):
    import_module(f"axolotl.{name}")  # once, before the ranks are forked
import_module("deepspeed")  # Accelerate imports it wherever it is installed

_build_mesh, _init = accelerate.ParallelismConfig.build_device_mesh, accelerate.Accelerator.__init__


def _with_fsdp(self, *args, fsdp_plugin=None, parallelism_config=None, **kwargs):
    """Accelerate turns FSDP on only for accelerators. All that follows runs on a CPU too."""
    is_wanted = os.environ.pop("ACCELERATE_USE_FSDP", None)
    _init(self, *args, **kwargs)
    if is_wanted or fsdp_plugin:
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = fsdp_plugin or accelerate.FullyShardedDataParallelPlugin()


accelerate.ParallelismConfig.build_device_mesh = lambda self, _: _build_mesh(self, "cpu")
accelerate.Accelerator.__init__ = _with_fsdp


def train(config, number=None, step=None):
    """After `step`, SIGKILL comes to both ranks, or any other signal to the second."""
    training_step = transformers.Trainer.training_step

    def signalled(trainer, *args, **kwargs):
        is_for_this_rank = number == signal.SIGKILL or trainer.args.process_index == 1
        if trainer.state.global_step == step and is_for_this_rank:
            os.kill(os.getpid(), number)
        return training_step(trainer, *args, **kwargs)

    transformers.Trainer.training_step = signalled
    warnings.simplefilter("error", stepwell.StepwellWarning)
    warnings.filterwarnings("default", "passing over", stepwell.StepwellWarning)
    import_module("axolotl.cli.train").do_cli(config)
