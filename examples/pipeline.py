"""The regression of engines.py in two stages: torchrun --nproc-per-node 2 examples/pipeline.py"""

import torch
import torch.distributed as dist
from common import join
from engines import RECIPE, build_model, micro_batches
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import stepwell

device, rank = join(), dist.get_rank()
part = (build_model()[2:] if rank else build_model()[:2]).to(device)  # slices keep their names
stage = PipelineStage(part, rank, 2, device)
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
stepper = stepwell.Stepper(stage, RECIPE)
state = {"model": part, "stepper": stepper}
with stepper, stepwell.Checkpoints("runs/pipeline", state, every=10, keep=2) as checkpoints:
    checkpoints.resume()
    while not stepper.done:
        inputs, losses = torch.cat(micro_batches(stepper.step_count, 0)).to(device), []
        schedule.step(*([inputs] if stage.is_first else []), target=inputs[:, :1], losses=losses)
        report = stepper.step(losses=losses)
        if checkpoints.save_if_due(report.step) and rank == 0:
            print(f"{stepper.engine}: step {report.step}, loss {report.loss:.4f}")
dist.destroy_process_group()
