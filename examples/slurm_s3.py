"""A run that survives preemption, with its checkpoints in a bucket. See docs/slurm-s3.md.

    torchrun --nproc-per-node 2 examples/slurm_s3.py                  # to a folder
    sbatch examples/slurm_s3.sbatch s3://my-bucket/run

The bucket's endpoint and keys come from the usual AWS_* environment variables.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from common import join, python_manual
from torch.nn.parallel import DistributedDataParallel

import stepwell

CONFIG = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    attention_dropout=0.1,
    use_cache=False,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/slurm", help="a folder, or s3://bucket/prefix")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-seconds", type=float, default=1800)
    args = parser.parse_args()

    device = join()
    torch.manual_seed(dist.get_rank())  # DDP gives every rank the weights of rank 0
    model = transformers.LlamaForCausalLM(CONFIG).to(device)
    # This option fixes the order of DDP's sums, which an exact resume needs on three ranks or more.
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    data = python_manual(64, 256)
    loader = stepwell.DataLoader(data, batch_size=8, shuffle=True, num_workers=1, drop_last=True)
    recipe = {
        "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1},
        "schedule": {"name": "cosine", "total_steps": args.steps, "warmup_ratio": 0.05},
        "clip": {"norm": 1.0},
    }
    stepper = stepwell.Stepper(wrapped, recipe, batches_per_epoch=len(loader))

    checkpoints = stepwell.Checkpoints(  # made before the loader starts its workers
        args.out,
        {"model": model, "stepper": stepper, "data": loader},
        every_seconds=args.save_seconds,
        background=True,
        keep=2,
    )
    with stepper, checkpoints:
        checkpoints.resume()
        while not stepper.done:
            for batch in loader:
                for tokens in stepper.accumulate([batch.to(device)]):
                    stepper.backward(stepper.model(tokens, labels=tokens).loss)
                report = stepper.step()
                if report.step % 10 == 0 and dist.get_rank() == 0:
                    print(f"step {report.step}: loss {report.loss:.4f}", flush=True)
                checkpoints.save_if_due(report.step)  # after SIGTERM: saves, then exits with 143
                if stepper.done:
                    break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
