"""What a save sends between the ranks, and which files a resume opens."""

import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job
from ranks import on_all_ranks, scenario
from releases import layouts
from support import assert_same_bits
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from wrappers import MESH, RANK

from stepwell import Checkpoints, Stepper, TrainingError
from stepwell.distributed.groups import SideGroup


@contextmanager
def messages():
    """The text of all that this rank sends to the others."""
    sent, send = [], SideGroup._send

    def watched(group, values, timeout):
        sent.extend(map(pickle.dumps, values.values()))
        send(group, values, timeout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SideGroup, "_send", watched)
        yield sent


def layers(count):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)), nn.BatchNorm1d(4))
    model[0].requires_grad_(False)
    return model


def trained(stepper):
    stepper.backward(stepper.model(torch.randn(3, 4) + RANK).square().sum())
    return stepper.step().step


@scenario("ddp", "fsdp2")
def a_later_save_sends_as_little_for_many_tensors_as_for_few(kind):
    sizes = []
    for count in (2, 40):
        model = (
            DistributedDataParallel(layers(count)) if kind == "ddp" else fully_shard(layers(count))
        )
        state = {"model": model, "stepper": (stepper := Stepper(model, {}))}
        with Checkpoints(f"flat-{kind}-{count}", state, trainable_only=True) as checkpoints:
            checkpoints.save(trained(stepper))
            step = trained(stepper)
            with messages() as sent:
                checkpoints.save(step)
        assert not any(on_all_ranks(any(b".weight" in each for each in sent)))
        sizes.append(sum(map(len, sent)))
    assert sizes[1] < 1.1 * sizes[0]


@scenario()
def a_plan_gives_way_when_ranks_begin_to_differ_or_a_tensor_is_added():
    def built():
        return {"model": (model := layers(2)), "optimizer": torch.optim.SGD(model.parameters())}

    def assert_resumes(step):
        checkpoints.save(step)
        twin = built()
        if "late" in model.state_dict():
            twin["model"].register_buffer("late", torch.zeros(2))
        assert Checkpoints("replanned", twin).resume() == step
        assert_same_bits(twin["model"].state_dict(), model.state_dict())

    model = (state := built())["model"]
    with Checkpoints("replanned", state) as checkpoints:
        assert_resumes(1)
        model[-1].running_mean += RANK
        assert_resumes(2)
        model[-1].running_mean.fill_(5)
        assert_resumes(3)
        if RANK:
            model.register_buffer("late", torch.ones(2))
        assert_resumes(4)
        model[1].weight.data += RANK
        with pytest.raises(TrainingError, match=r"differ in 1\.weight"):
            checkpoints.save(5)


@scenario(0, 1)
def a_resume_opens_no_other_ranks_shards(dim):
    def built(value):
        whole = value * torch.arange(48.0).view(6, 8)
        weight = nn.Parameter(distribute_tensor(whole, MESH, [Shard(dim)], src_data_rank=None))
        return nn.ParameterDict({"weight": weight})

    with Checkpoints(f"own-{dim}", {"model": built(1)}) as checkpoints:
        checkpoints.save(1)
    opened, real = set(), Path.open
    with (
        pytest.MonkeyPatch.context() as patch,
        Checkpoints(f"own-{dim}", {"model": (model := built(0))}) as checkpoints,
    ):
        patch.setattr(Path, "open", lambda p, *a, **k: (opened.add(p.name), real(p, *a, **k))[1])
        checkpoints.resume()
    assert {name for name in opened if ".rank" in name} == {f"model.rank{RANK}.safetensors"}
    assert_same_bits(model["weight"].to_local(), built(1)["weight"].to_local())


class Container(torch.optim.Optimizer):
    """As torchtitan's, whose state dict is flat, by name, and holds DTensors."""

    def __init__(self, model):
        self.model, self.inner = model, torch.optim.AdamW(model.parameters())
        self.options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)
        super().__init__(model.parameters(), {})

    def state_dict(self):
        return dcp_state.get_optimizer_state_dict(self.model, self.inner, options=self.options)

    def load_state_dict(self, state):
        dcp_state.set_optimizer_state_dict(self.model, self.inner, state, options=self.options)


@scenario()
def a_container_of_sharded_optimizers_resumes():
    runs = [{"model": (m := fully_shard(layers(2))), "optimizer": Container(m)} for _ in range(2)]
    runs[0]["model"](torch.randn(3, 4)).square().sum().backward()
    runs[0]["optimizer"].inner.step()
    with Checkpoints("container", runs[0]) as saver, Checkpoints("container", runs[1]) as loader:
        saver.save(1)
        loader.resume()
    saved, loaded = (run["optimizer"].inner.state[run["model"][1].weight] for run in runs)
    assert saved["exp_avg"].full_tensor().any()
    assert_same_bits(*({k: s[k].to_local() for k in s.keys() - {"step"}} for s in (loaded, saved)))


@scenario("fsdp2", "flat", "pipeline")
def a_background_save_holds_its_own_step_while_training_goes_on(kind):
    job, twin = Job(kind).to(2), Job(kind, seed=1)
    with job.checkpoints(f"lent-{kind}", background=True) as checkpoints:
        checkpoints.save(2)
        job.to(5)
    with twin.checkpoints(f"lent-{kind}") as checkpoints:
        checkpoints.resume()
    assert_same_bits(twin.to(5).state(), job.state())


@scenario()
def format_2_gives_each_rank_its_own_buffers():
    if not RANK:
        shutil.unpack_archive(layouts.ARCHIVE, "released")
    dist.barrier()
    model = layouts.of_rank(RANK, sharded=True, blank=True)
    with Checkpoints("released/ranks", {"model": model}) as checkpoints:
        checkpoints.resume()
    assert model[1].running_mean.tolist() == [RANK + 1] * 5
    assert model[0].weight.full_tensor().flatten().tolist() == list(range(15))
