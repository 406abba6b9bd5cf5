"""Simulated ranks, whose plans are written out and read back as a checkpoint's files are."""

import itertools
import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from stepwell.checkpoint.format.lazy import Computed
from stepwell.checkpoint.format.shards import index_file, read_index, shard_file
from stepwell.checkpoint.plan import Description, Form, plans_for, still_holds

NAME = "model.safetensors"


def grid(whole, cuts):
    """The blocks of a mesh that cuts each dimension as `torch.chunk` does, by corner."""
    spans = [
        [(int(part[0]), len(part)) for part in torch.arange(size).chunk(count)]
        for size, count in zip(whole.shape, cuts, strict=True)
    ]
    return {
        tuple(at for at, _ in sides): whole[*(slice(at, at + size) for at, size in sides)]
        for sides in itertools.product(*spans)
    }


def described(whole, blocks, replicas=1):
    return [
        Description(
            {NAME: {"w": Form(tuple(whole.shape), "F32", 0, {corner: tuple(values.shape)})}},
            {(NAME, "w", corner): int(values.sum())} if replicas > 1 else {},
        )
        for _ in range(replicas)
        for corner, values in blocks.items()
    ]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.data(),
)
def test_any_window_of_any_grid_reads_back_from_only_its_writers(sides, replicas, data):
    shape, cuts = zip(*sides, strict=True)
    whole = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
    blocks, opened = grid(whole, cuts), set()
    plans = plans_for(described(whole, blocks, replicas))
    written = [plan.blocks.get(shard_file(NAME, rank), {}) for rank, plan in enumerate(plans)]
    assert sorted(place[2] for own in written for place in own.values()) == sorted(blocks)

    def open_shard(rank):
        opened.update(place[2] for place in written[rank].values())
        return {key: Computed.of(blocks[place[2]]) for key, place in written[rank].items()}

    (tensor,) = read_index(json.loads(plans[0].indices[index_file(NAME)]), open_shard).values()
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    window = [
        range(at, data.draw(st.integers(at + 1, n))) for at, n in zip(starts, shape, strict=True)
    ]
    expected = whole[*(slice(each.start, each.stop) for each in window)]
    assert tensor.window(window).equal(expected)
    assert opened == {
        at
        for at, values in blocks.items()
        if torch.isin(values.flatten(), expected.flatten()).any()
    }


def test_an_index_is_as_short_for_a_thousand_ranks_as_for_eight():
    whole = torch.zeros(4096, 2)
    first = [plans_for(described(whole, grid(whole, [ranks, 1])))[0] for ranks in (8, 1024)]
    indices = [json.loads(plan.indices[index_file(NAME)]) for plan in first]
    assert [len(index["w"]["stacks"]) for index in indices] == [1, 1]


def test_a_plan_holds_until_a_replica_or_a_shape_changes():
    whole = torch.arange(8.0)
    before = described(whole, grid(whole, [2]), replicas=2)
    plans = plans_for(before)
    for plan, description in zip(plans, before, strict=True):
        plan.contents = description.contents

    def holds(now):
        return still_holds([plan.digests(each) for plan, each in zip(plans, now, strict=True)])

    after = described(whole + 1, grid(whole + 1, [2]), replicas=2)
    assert holds(after)
    assert not holds([*after[:3], before[3]])
    assert not holds(described(whole[:6], grid(whole[:6], [2]), replicas=2))
