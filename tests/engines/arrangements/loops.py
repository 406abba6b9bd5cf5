"""Loops that people write, on every engine, beside one process."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from common import RECIPE, Net, check_against_one_process, counted, step, window
from ranks import on_all_ranks, scenario
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrappers import MESH, RANK, SIZE, WRAP, fsdp2, weights_of

import stepwell
from stepwell import Stepper, StepwellWarning, TrainingError

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}
WHOLE = {"accumulation": {"sharded": False}}
HYBRID = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=("replicate", "shard"))


def stepper_on(engine, recipe=SGD, model=None, **options):
    """An engine's name may end in "-whole", for gradients that are held whole."""
    name, _, whole = engine.partition("-")
    wrap = partial(fsdp2, mesh=HYBRID) if name == "hybrid" else WRAP[name]
    return Stepper(wrap(model or Net()), recipe | WHOLE if whole else recipe, **options)


class Plain:
    """SGD in one process on the joined batch."""

    def __init__(self, model=None):
        self.model, self.tokens = model or Net(), 0

    def check(self, stepper, report, batches):
        loss = self.model([torch.cat(parts) for parts in zip(*batches, strict=True)])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1e9)
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()
        self.model.zero_grad()
        self.tokens += sum(map(counted, batches))
        assert (report.grad_norm, report.loss) == pytest.approx(
            (norm.item(), loss.item()), rel=1e-4
        )
        assert report.tokens_seen == self.tokens
        assert_close(weights_of(stepper.model), dict(self.model.named_parameters()))

    def check_a_whole_window(self, stepper, k=9):
        everyones = [batch for rank in range(SIZE) for batch in window(k, rank)]
        self.check(stepper, step(stepper, window(k, RANK)), everyones)


def loop(stepper, batches, script):
    """Each letter says what a micro-batch gets: Both passes, Forward only, None, or a break (x)."""
    for action, batch in zip(script, stepper.accumulate(batches, counted), strict=False):
        if action == "x":
            break
        loss = None if action == "N" else stepper.model(batch)
        if action == "B":
            stepper.backward(loss)
    return stepper.step()


def check_scripts(stepper, scripts_by_step):
    plain = Plain()
    for k, scripts in enumerate(scripts_by_step):
        windows = [window(4 * k, rank, len(scripts[rank])) for rank in range(SIZE)]
        report = loop(stepper, windows[RANK], scripts[RANK])
        pairs = (p for w, s in zip(windows, scripts, strict=True) for p in zip(w, s, strict=True))
        plain.check(stepper, report, [batch for batch, action in pairs if action == "B"])
    plain.check_a_whole_window(stepper)


@scenario("fsdp1", "flat", "fsdp1-whole", "flat-whole", "fsdp2-whole", "hybrid")
def matches_one_process(engine):
    stepper = stepper_on(engine, RECIPE)
    assert stepper.engine == {"flat": "fsdp1", "hybrid": "fsdp2"}.get(
        name := engine.partition("-")[0], name
    )
    check_against_one_process(stepper, partial(weights_of, stepper.model))


@scenario("ddp", "fsdp2", "fsdp2-whole", "hybrid", "fsdp1", "flat")
def a_window_that_all_ranks_cut_gives_the_update_of_the_rest(engine):
    scripts = ["BBx", "BBN", "NBB", "BFB", "BBF", "BBB", "Bxx"]
    check_scripts(stepper_on(engine), [[script] * SIZE for script in scripts])


@scenario(ranks=4)
def a_cut_window_on_a_hybrid_mesh():
    a_window_that_all_ranks_cut_gives_the_update_of_the_rest("hybrid")


@scenario(False, True)
def ddp_lets_each_rank_cut_its_own_window(find_unused_parameters):
    model = DistributedDataParallel(Net(), find_unused_parameters=find_unused_parameters)
    scripts = ["B B", "B N", "F B", "BBB Bxx", "BBF BBB", "NNN BBB", "NBB BNB", "B B", "N B"]
    check_scripts(Stepper(model, SGD), [each.split() for each in scripts])


@scenario("fsdp2", "hybrid", "fsdp2-whole", "flat")
def sharded_ranks_that_cut_differently_all_raise_and_can_go_on(engine):
    stepper, plain = stepper_on(engine), Plain()
    for script in ("BBx", "BBN", "NBB", "BFB", "BBF"):
        with pytest.raises(TrainingError, match=r"have come apart|rank 1 left out"):
            loop(stepper, window(0, RANK), script if RANK else "BBB")
        with pytest.raises(TrainingError, match=r"have come apart|rank 1 left out"):
            stepper.step()
        stepper.zero_grad()
        plain.check_a_whole_window(stepper)


@scenario("ddp", "fsdp2", "fsdp2-whole", "hybrid", "fsdp1", "flat", "fsdp1-whole", "flat-whole")
def zero_grad_drops_a_window_that_failed(engine):
    stepper, plain = stepper_on(engine), Plain()
    for failing in (1, 2):
        with contextlib.suppress(MemoryError):
            for index, batch in enumerate(stepper.accumulate(window(0, RANK), counted)):
                loss = stepper.model(batch)
                if index == failing:
                    raise MemoryError
                stepper.backward(loss)
        stepper.zero_grad()
        plain.check_a_whole_window(stepper)


@scenario()
def fsdp1_refuses_to_cut_a_window_of_whole_gradients():
    with pytest.raises(TrainingError, match="holds whole gradients"):
        loop(stepper_on("flat-whole"), window(0, RANK), "BBx")


@scenario()
def ddp_averages_when_the_loop_calls_the_module_inside_it():
    stepper, plain = stepper_on("ddp", model=(model := Net())), Plain()
    for batch in stepper.accumulate(window(0, RANK), counted):
        stepper.backward(model(batch))
    plain.check(stepper, stepper.step(), window(0, 0) + window(0, 1))
    plain.check_a_whole_window(stepper)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared = nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 5) for _ in range(4))

    def forward(self, rows, expert):
        return self.experts[expert](self.shared(rows)).float().square().mean()


@scenario(*((mesh, sharded) for mesh in ("flat", "hybrid") for sharded in (True, False)))
def each_micro_batch_may_use_other_experts(mesh, sharded):
    def build():
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        options = {"mesh": HYBRID if mesh == "hybrid" else MESH, "mp_policy": policy}
        fully_shard((model := Routed()).experts[3], **options)
        return fully_shard(model, **options)

    control, generator = build(), torch.Generator().manual_seed(RANK)
    stepper = Stepper(build(), {**SGD, "accumulation": {"sharded": sharded}})
    for experts in ([1, 0], [3, 2, 2, 0], [0, 3]):
        batches = [(torch.randn(4, 8, generator=generator), expert) for expert in experts]
        for batch in stepper.accumulate(batches):
            stepper.backward(stepper.model(*batch))
            (control(*batch) / len(batches)).backward()
        assert [p.grad is None for p in stepper.model.parameters()] == [
            p.grad is None for p in control.parameters()
        ]
        stepper.step()
        torch.optim.SGD(control.parameters(), lr=0.1).step()
        control.zero_grad()
        assert_close(weights_of(stepper.model), weights_of(control), rtol=0, atol=1e-4)


@scenario(True, False, ranks=4)
def other_experts_in_each_micro_batch_on_a_hybrid_mesh(sharded):
    each_micro_batch_may_use_other_experts("hybrid", sharded)


def collectives_in(work):
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


@scenario(ranks=4)
def a_hybrid_mesh_defers_only_the_all_reduce():
    stepper, seen = stepper_on("hybrid"), []
    for batch in stepper.accumulate(window(0, RANK)):
        names = collectives_in(partial(stepper.backward, stepper.model(batch)))
        seen.append(
            [sum(kind in name for name in names) for kind in ("reduce_scatter", "allreduce")]
        )
    assert seen == [[2, 0], [2, 0], [2, 2]]


def live_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors += [each.grad for each in tensors if isinstance(each, nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if type(t) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@scenario(True, False)
def gradients_take_what_the_plan_says(sharded):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))

    recipe, model = stepwell.load_recipe({"accumulation": {"sharded": sharded}}), build()
    for module in (*model, model):
        fully_shard(module, mesh=MESH)
    stepper, before = Stepper(model, recipe), live_bytes()
    for batch in stepper.accumulate([torch.ones(1, 256)] * 3):
        stepper.backward(model(batch).sum())
        if not stepper.syncing:
            held = live_bytes() - before
    planned = stepwell.plan_run(build(), recipe, world_size=SIZE).memory.gradients
    assert planned == 4 * 256 * 256 * 4 // (SIZE if sharded else 1)
    assert held == pytest.approx(planned, rel=0.02)


@scenario(ranks=4)
def gradients_are_a_quarter_on_four_ranks():
    gradients_take_what_the_plan_says(sharded=True)


@scenario("ddp", "fsdp2", "fsdp1", "flat")
def an_unfrozen_block_is_trained_on_the_joined_batch(engine):
    model, plain = Net(), Plain()
    for each in (model, plain.model):
        each.block.requires_grad_(False)
    stepper = stepper_on(engine, model=model)
    plain.check_a_whole_window(stepper, 0)
    for each in (model, plain.model):
        each.block.requires_grad_(True)
    for k in (1, 2):
        plain.check_a_whole_window(stepper, k)


@scenario()
def a_module_that_is_added_inside_ddp_starts_from_rank_0s_values():
    stepper, plain = stepper_on("ddp", model=(model := Net())), Plain()
    plain.check_a_whole_window(stepper, 0)
    for each, seed in ((model, RANK), (plain.model, 0)):
        torch.manual_seed(seed)
        each.block.append(nn.Linear(70, 70))
    plain.check_a_whole_window(stepper, 1)
    model.gate = nn.Linear(70, 1)
    with pytest.raises(TrainingError, match="replaced or removed inside DDP"):
        step(stepper, window(2, RANK))


@scenario()
def a_plain_module_that_is_added_to_a_sharded_model_is_named():
    stepper = stepper_on("fsdp2", model=(model := Net()))
    model.block.append(nn.Linear(70, 70))
    with pytest.raises(TrainingError, match=r"block.3.weight.*fsdp2 cannot take them on"):
        step(stepper, window(0, RANK))


@scenario()
def several_modules_may_have_different_wrappers():
    stepper = Stepper({"a": WRAP["ddp"](Net()), "b": fsdp2(Net())}, SGD)
    plain = Plain()
    for batch in stepper.accumulate(window(0, RANK), counted):
        stepper.backward(stepper.model["a"](batch) + stepper.model["b"](batch))
    report = stepper.step()
    plain.model([torch.cat(p) for p in zip(*window(0, 0), *window(0, 1), strict=True)]).backward()
    norm = nn.utils.clip_grad_norm_(plain.model.parameters(), 1e9).item()
    assert report.grad_norm == pytest.approx(norm * 2**0.5, rel=1e-5)
    names = {name for group in stepper.optimizer.param_groups for name in group["param_names"]}
    assert names == {f"{key}.{name}" for key in "ab" for name, _ in Net().named_parameters()}


@scenario("ddp", "fsdp2")
def a_run_on_each_rank_has_its_own_norm_loss_and_tokens(engine):
    mesh = HYBRID["shard"]
    options = {"mesh": mesh} if engine == "fsdp2" else {"process_group": mesh.get_group()}
    stepper, plain = Stepper(WRAP[engine](Net(), **options), SGD), Plain()
    assert stepper.topology.ranks == tuple(mesh.mesh.tolist())
    for k in range(1 + HYBRID.get_local_rank("replicate")):  # the runs need not keep pace
        batches = [batch for rank in stepper.topology.ranks for batch in window(k, rank)]
        plain.check(stepper, step(stepper, window(k, RANK)), batches)


@scenario("ddp", "fsdp2", ranks=4)
def runs_on_two_pairs_of_ranks(engine):
    a_run_on_each_rank_has_its_own_norm_loss_and_tokens(engine)


@scenario()
def a_flipped_bit_is_found_at_the_next_check():
    stepper = stepper_on("ddp", RECIPE, model := Net(), check_replicas_every=3)
    for k in range(2):
        step(stepper, window(k, RANK))
    assert stepper.check_replicas() == {}
    if RANK:
        stepper.optimizer.state[model.gate.bias]["exp_avg_sq"].view(torch.int32)[0] ^= 1 << 10
    with pytest.raises(TrainingError, match=r"exp_avg_sq of gate.bias \(rank 0 against rank 1\)"):
        step(stepper, window(2, RANK))


@scenario()
def gradients_that_nothing_averages_are_found_after_the_first_step():
    model = Net()
    stepper = Stepper(fully_shard(model, mesh=MESH, ignored_params={model.gate.weight}), SGD)
    with pytest.raises(TrainingError, match=r"differ in gate.weight \(rank 0 against rank 1\)"):
        step(stepper, window(0, RANK))


@scenario()
def all_ranks_use_one_backend():
    recipe = {"optimizer": {"backend": "reference" if RANK else "numba"}}
    with pytest.warns(StepwellWarning, match="rank 1 would update with other kernels"):
        stepper = stepper_on("ddp", recipe)
    assert {group["backend"] for group in stepper.optimizer.param_groups} == {"reference"}


@scenario()
def a_plateau_goes_by_the_mean_over_the_ranks():
    stepper = stepper_on("ddp", {**SGD, "schedule": {"name": "plateau", "patience": 0}})
    for metrics in ([2, 2], [3, 0], [0, 4]):
        stepper.observe(metrics[RANK])
    assert on_all_ranks(stepper.lr) == pytest.approx([0.01, 0.01])


@scenario()
def counts_never_use_the_models_group():
    """On NCCL they would make the host wait for the device."""
    stepper = stepper_on("fsdp2")
    assert collectives_in(lambda: list(stepper.accumulate(window(0, RANK), counted))) == []
