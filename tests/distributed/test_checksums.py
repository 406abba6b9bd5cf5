import random

import pytest
import torch

from stepwell.distributed import checksums as module
from stepwell.distributed.checksums import _weighted_sum, checksums, fingerprints
from stepwell.distributed.regions import Block, blocks_of
from stepwell.distributed.shards import FlatShard

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.complex64]


def drawn(rng, dtype):
    shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.rand(shape, generator=generator) * 200).floor().to(dtype)


def marks(tensor):
    return fingerprints({"": tensor})[""], *checksums([tensor])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flat_runs_tile_the_tensor_and_their_sums_add_up_to_its_own(dtype):
    rng = random.Random(0)
    for _ in range(20):
        whole = drawn(rng, dtype)
        cuts = sorted(rng.randint(0, whole.numel()) for _ in range(3))
        rebuilt, covered, total = torch.zeros_like(whole), torch.zeros(whole.shape), 0
        for start, stop in zip([0, *cuts], [*cuts, whole.numel()], strict=True):
            for block in blocks_of(
                FlatShard(whole.view(-1)[start:stop], start, whole.shape, whole)
            ):
                sides = zip(block.corner, block.values.shape, strict=True)
                place = tuple(slice(at, at + size) for at, size in sides)
                rebuilt[place] = block.values
                covered[place] += 1
                total += int(_weighted_sum(block, whole.shape))
        assert rebuilt.equal(whole)
        assert (covered == 1).all()
        assert (
            total - int(_weighted_sum(Block((0,) * whole.dim(), whole), whole.shape))
        ) % 2**64 == 0


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
def test_any_flipped_bit_changes_the_marks(dtype):
    rng = random.Random(1)
    for _ in range(30):
        tensor = drawn(rng, dtype)
        before = marks(tensor)
        tensor.view(-1).view(torch.uint8)[rng.randrange(tensor.nbytes)] ^= 1 << rng.randrange(8)
        assert set(before).isdisjoint(marks(tensor))


def test_marks_go_by_values_in_order_and_not_by_memory():
    tensor = torch.randn(6, 70_000, generator=torch.Generator().manual_seed(0))
    assert marks(tensor.T.contiguous().T) == marks(tensor)
    others = [-tensor, tensor.flip(0), tensor.flip(1), tensor * 2, tensor]
    assert len({mark for other in others for mark in marks(other)}) == 2 * len(others)


def test_a_device_computes_the_same_sums_as_the_host(monkeypatch):
    tensor = torch.randn(3, 5, 70, generator=torch.Generator().manual_seed(0))
    expected = fingerprints({"": tensor})
    monkeypatch.setattr(module, "_host_products", module._device_products)
    monkeypatch.setattr(module, "_CHUNK", 64)
    assert fingerprints({"": tensor}) == expected


def test_a_checksum_leaves_the_storage_resizable():
    tensor = torch.ones(8)
    marks(tensor)
    tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().nbytes() == 0
