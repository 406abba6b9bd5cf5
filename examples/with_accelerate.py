"""accelerate launch examples/with_accelerate.py"""

import torch
from accelerate import Accelerator
from loop import build_model, train

accelerator = Accelerator(cpu=not torch.accelerator.is_available())
train(build_model(), accelerator.process_index, accelerator=accelerator)
accelerator.end_training()
