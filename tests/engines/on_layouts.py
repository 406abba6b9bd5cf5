"""Each kind of model under FSDP2, and two under FSDP1 and ZeRO-3, against its own library."""

import os
import re
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

os.environ["HF_MODULES_CACHE"] = f"code{os.environ['RANK']}"

import torch
import torch.distributed as dist
from models import BASES, CASES, Case, assert_opens_alike, publisher
from ranks import run_scenarios
from support import assert_same_bits
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor

import stepwell
from stepwell.names import canonical, reshard

BLOCKS = ("DecoderLayer", "T5Block", "GPT2Block", "TransformerBlock")


def whole(model):
    reshard(model)
    state = model.state_dict()
    return {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in state.items()}


def started(case, root, seed, **options):
    model = case.build(published, seed)
    stacks = (m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    for block in [
        each for stack in stacks for each in stack if type(each).__name__.endswith(BLOCKS)
    ]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = stepwell.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    state = {"model": model, "optimizer": optimizer}
    return model, optimizer, stepwell.Checkpoints(root, state, **options)


def opens_loads_and_resumes(case):
    root = Path(str(case).replace(" ", "_")).absolute()
    model, optimizer, checkpoints = started(case, root / "run", 0)
    case.train(model, optimizer, range(2))
    with checkpoints:
        checkpoints.save(2)
    case.train(model, optimizer, range(2, 4))
    resumed, optimizer, checkpoints = started(case, root / "run", 1, consolidate=True)
    with checkpoints:
        assert checkpoints.resume() == 2
        case.train(resumed, optimizer, range(2, 4))
        folder = checkpoints.save(4)
    weights = whole(model)
    assert_same_bits(whole(resumed), weights)

    plain = case.build(published)
    plain.load_state_dict(weights)
    case.save(plain, root / f"control{dist.get_rank()}")
    dist.barrier()
    if case.method != "p-tuning":
        other, _, checkpoints = started(case, root / "new", 2)
        checkpoints.resume(root / "control0", weights_only=True)
        assert torch.equal(case.outputs(other), case.outputs(model))
    if dist.get_rank():
        stepwell.export_checkpoint(folder, folder := root / "out")
    assert_opens_alike(case, published, folder, root / "control0")


def fsdp1_consolidates_exports_and_loads(case):
    def wrapped(seed):
        options = {"use_orig_params": True, "device_id": torch.device("cpu")}
        layers = partial(
            lambda_auto_wrap_policy, lambda_fn=lambda m: type(m).__name__.endswith(BLOCKS)
        )
        return FullyShardedDataParallel(
            case.build(published, seed), auto_wrap_policy=layers, **options
        )

    root = Path(f"fsdp1-{case}").absolute()
    with stepwell.Checkpoints(root / "run", {"model": wrapped(0)}, consolidate=True) as checkpoints:
        folder = checkpoints.save(1)
    case.save(plain := case.build(published), root / f"control{dist.get_rank()}")
    dist.barrier()
    for source in (folder, root / "control0"):
        with stepwell.Checkpoints(root / "new", {"model": (other := wrapped(1))}) as checkpoints:
            checkpoints.resume(source, weights_only=True)
        with FullyShardedDataParallel.summon_full_params(other):
            loaded = {canonical(name): param.clone() for name, param in other.named_parameters()}
        assert_same_bits(loaded, dict(plain.named_parameters()))
    if dist.get_rank():
        stepwell.export_checkpoint(folder, folder := root / "out")
    assert_opens_alike(case, published, folder, root / "control0")


def zero_3_consolidates_and_exports(case):
    import deepspeed

    root = Path(f"zero-{case}").absolute()
    model = case.build(published)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(BASES[case.base].run(engine).square().mean())
    engine.step()
    with stepwell.Checkpoints(root / "run", {"model": engine}, consolidate=True) as checkpoints:
        folder = checkpoints.save(1)
    plain = case.build(published)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        plain.load_state_dict(model.state_dict())
    case.save(plain, root / f"control{dist.get_rank()}")
    dist.barrier()
    if dist.get_rank():
        stepwell.export_checkpoint(folder, folder := root / "out")
    assert_opens_alike(case, published, folder, root / "control0")


# These do not train under a plain `fully_shard`, whoever saves them.
cases = [
    c
    for c in CASES
    if not re.search("torchao|nf4|int8", c.base) and c.method not in ("adalora", "vblora")
]
published = publisher(sys.argv[1])
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
scenarios = {str(case): partial(opens_loads_and_resumes, case) for case in cases}
for case in (Case("experts"), Case("dense", "lora")):
    scenarios[f"FSDP1 {case}"] = partial(fsdp1_consolidates_exports_and_loads, case)
    scenarios[f"ZeRO-3 {case}"] = partial(zero_3_consolidates_and_exports, case)
run_scenarios({name: each for name, each in scenarios.items() if re.search(sys.argv[2], name)})
