"""torchrun --nproc-per-node 2 examples/zero.py (without a GPU, set DS_ACCELERATOR=cpu)"""

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from loop import build_model, train

backend = "nccl" if torch.cuda.is_available() else "gloo"
accelerator = Accelerator(
    deepspeed_plugin=DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 2}}),
    kwargs_handlers=[InitProcessGroupKwargs(backend=backend)],
)
train(build_model(), accelerator.process_index, accelerator=accelerator)
accelerator.end_training()
