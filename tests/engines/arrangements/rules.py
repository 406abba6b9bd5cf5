"""Rules that work on whole matrices or on global sums give what they give in one process."""

import copy
from unittest.mock import patch

import torch
from ranks import on_all_ranks, scenario
from support import assert_same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from wrappers import RANK, SIZE

import stepwell
from stepwell.distributed.shards import local, whole
from stepwell.optim.muon import MuonRule

SHAPES = [(9, 10)] * 3 + [(1, 33), (5,), (4, 3, 5), (1, 6, 2), (5, 3, 2, 2)]
MATRICES = 3 + 1 + 4 + 1 + 1
RULES = {
    "Muon": {"lr": 0.02, "matrices": "all"},
    "NorMuon": {},
    "Apollo": {"rank": 2, "matrices": "all"},
    "Adafactor": {"beta1": 0.9},
    "AdEMAMix": {},
    "Prodigy": {"d0": 1e-3},
    "ScheduleFreeAdamW": {},
}


def cut(sizes, *dims):
    """Places a tensor on a mesh of these sizes. A dimension of None is replicated."""
    mesh = init_device_mesh("cpu", sizes)

    def place(value):
        cuts = [Replicate() if d is None else Shard(min(d, value.dim() - 1)) for d in dims]
        return distribute_tensor(value, mesh, cuts, src_data_rank=None)

    return place


def built(rule, place=torch.clone, shapes=SHAPES, dtype=torch.float64, **options):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    params = [nn.Parameter(place(value)) for value in values]
    return vars(stepwell)[rule](params, backend="reference", **RULES[rule], **options)


def trained(optimizer, place=torch.clone, steps=range(4)):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = place((1 + torch.randn(param.shape, generator=generator)).to(param.dtype))
        optimizer.step()
    return [whole(optimizer.master(param)) for param in params]


def iterated(work):
    """What `work` returns, and how many matrices each rank orthogonalised for it."""
    original = MuonRule._newton_schulz
    with patch.object(MuonRule, "_newton_schulz", autospec=True, side_effect=original) as spy:
        result = work()
    return result, on_all_ranks(sum(len(call.args[1]) for call in spy.call_args_list))


def equals_one_process(rule, place, **options):
    expected = trained(built(rule, **options))
    actual, counts = iterated(lambda: trained(built(rule, place, **options), place))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    return counts


@scenario(*RULES)
def a_sharded_rule_equals_one_process(rule):
    for dim in (0, 1):
        counts = equals_one_process(rule, cut((SIZE,), dim), max_grad_norm=5)
        assert sum(counts) == 4 * MATRICES * rule.endswith("Muon")


@scenario("Muon", "NorMuon")
def fused_weights_may_be_cut_through_a_part(rule):
    equals_one_process(rule, cut((SIZE,), 0), shapes=[(9, 4), (3, 9, 4)], split=[6, 3])


@scenario((None, 0), (0, 1), (0, 0), (None, None), ranks=4)
def each_matrix_has_one_owner_on_a_mesh_of_two_dimensions(first, second):
    place, shapes = cut((2, 2), first, second), [*SHAPES[:4], SHAPES[-1]]
    assert sum(equals_one_process("NorMuon", place, shapes=shapes)) == 4 * len(shapes)
    equals_one_process("NorMuon", place, shapes=SHAPES[5:7])


@scenario()
def large_matrices_are_batched_so_that_every_rank_has_one():
    with patch("stepwell.runtime.update.sorting._SHAPED_ELEMENTS", 10):
        assert equals_one_process("Muon", cut((SIZE,), 0), shapes=[(9, 10)] * 4) == [8, 8]


@scenario()
def experts_sharded_by_their_first_dimension_send_only_norms():
    place = cut((SIZE,), 0)
    optimizer = built("Muon", place, [(4, 8, 6)] * 2)
    trained(optimizer, place, [0])
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert sum(event.name.startswith("gloo:") for event in profile.events()) == 2


@scenario()
def replicas_share_the_iteration_if_a_stepper_or_a_topology_says_what_they_are():
    expected = trained(built("NorMuon"))
    for topology, total in ((stepwell.Topology(), 1), (None, SIZE)):
        optimizer = built("NorMuon", topology=topology)
        actual, counts = iterated(lambda optimizer=optimizer: trained(optimizer))
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
        assert sum(counts) == 4 * MATRICES * total

    torch.manual_seed(RANK)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))))
    stepper = stepwell.Stepper(model, {"optimizer": {"name": "muon", "backend": "reference"}})
    stepper.backward(model(torch.randn(3, 6)).square().mean())
    assert iterated(stepper.step)[1] == [2, 2]
    assert_same_bits(*on_all_ranks([param.detach() for param in model.parameters()]))


@scenario()
def prodigy_sums_over_tensors_that_differ_by_rank_even_if_a_rank_has_no_gradient():
    def descend(optimizer, params, owners):
        for step in range(8):
            for param, owner in zip(params, owners, strict=True):
                param.grad = None if step == 5 and owner != 0 else param.detach() - 3 - (owner or 0)
            optimizer.step()
        return float(optimizer.param_groups[0]["d"])

    every, own = ([nn.Parameter(torch.zeros(7).double()) for _ in range(n)] for n in (2, 1))
    topology = stepwell.Topology(per_rank=own)
    expected = descend(stepwell.Prodigy(every, backend="reference"), every, [0, 1])
    actual = descend(stepwell.Prodigy(own, backend="reference", topology=topology), own, [RANK])
    torch.testing.assert_close(actual / expected, 1.0)
    torch.testing.assert_close(own[0] * 1e6, every[RANK] * 1e6)


@scenario(*RULES)
def a_sharded_state_dict_resumes_bit_for_bit(rule):
    place = cut((SIZE,), 0)
    options = {"shapes": [(64, 64), *SHAPES[3:]], "dtype": torch.bfloat16, "state_bits": 8}
    expected = trained(built(rule, place, **options), place)
    first, second = (built(rule, place, **options) for _ in "ab")
    trained(first, place, range(2))
    if rule == "ScheduleFreeAdamW":
        first.eval()
    for source, target in zip(*(o.param_groups[0]["params"] for o in (first, second)), strict=True):
        local(target).detach().copy_(local(source))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    if rule == "ScheduleFreeAdamW":
        second.train()
    assert_same_bits(trained(second, place, range(2, 4)), expected)
