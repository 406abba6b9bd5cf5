"""Pretrain a mixture of experts with Muon under FSDP2. See docs/moe-muon.md.

    torchrun --nproc-per-node 2 examples/moe_muon.py

The model is built on the meta device, so no rank ever holds all of it.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from common import join, python_manual
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwell

EXPERT_WIDTH = 32
CONFIG = transformers.MixtralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=EXPERT_WIDTH,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    num_experts_per_tok=2,
    output_router_logits=True,  # adds the load-balancing loss
    use_cache=False,
)


def sharded_model(device: torch.device) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(CONFIG)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    model.to_empty(device=device)
    # torch gives each shard its own random numbers on a GPU, but on a CPU the seeds must differ.
    torch.manual_seed(dist.get_rank() if device.type == "cpu" else 0)
    model.init_weights()  # also fills the rotary buffers, which no checkpoint holds
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/moe")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()

    device = join()
    model = sharded_model(device)
    loader = stepwell.DataLoader(python_manual(64, 256), batch_size=8, shuffle=True, drop_last=True)
    recipe = {
        "optimizer": {"name": "muon", "lr": 0.02, "adamw_lr": 3e-3},
        "groups": [
            {"match": "*.experts.gate_up_proj", "split": [EXPERT_WIDTH, EXPERT_WIDTH]},
            {"match": "*.mlp.gate.weight", "use_muon": False},  # the router
        ],
        "schedule": {"name": "wsd", "total_steps": args.steps, "decay_ratio": 0.2},
        "clip": {"norm": 1.0},
    }
    stepper = stepwell.Stepper(model, recipe, batches_per_epoch=len(loader))

    state = {"model": model, "stepper": stepper, "data": loader}
    checkpoints = stepwell.Checkpoints(args.out, state, every=args.save_every, keep=2)
    with stepper, checkpoints:
        checkpoints.resume()
        windows = loader.windows(2)
        while not stepper.done:
            for batch in stepper.accumulate(next(windows), weight=len, tokens=torch.numel):
                tokens = batch.to(device)
                stepper.backward(stepper.model(tokens, labels=tokens).loss)
            report = stepper.step()
            saved = checkpoints.save_if_due(report.step, {"loss": report.loss})
            if saved and dist.get_rank() == 0:
                print(f"step {report.step}: loss {report.loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
