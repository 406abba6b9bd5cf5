"""A data loader goes on with the batches, and the random numbers, of an unbroken run."""

import datasets
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler, StatefulDistributedSampler

from stepwell import CheckpointError, Checkpoints, DataLoader, StepwellWarning

ROWS, BATCHES = range(24), 3
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def shuffled(workers):
    return StatefulDataLoader(ROWS, 8, shuffle=True, num_workers=workers), None


def with_a_generator(workers):
    generator = torch.Generator().manual_seed(3)
    return StatefulDataLoader(ROWS, 8, True, generator=generator, num_workers=workers), None


def distributed(workers, kind=data.DistributedSampler):
    sampler = kind(ROWS, num_replicas=2, rank=1)
    return StatefulDataLoader(ROWS, 4, sampler=sampler, num_workers=workers), sampler


def stateful_distributed(workers):
    return distributed(workers, StatefulDistributedSampler)


def within_a_batch_sampler(workers):
    sampler = data.DistributedSampler(ROWS, num_replicas=2, rank=1)
    batches = BatchSampler(sampler, 4, drop_last=False)
    return StatefulDataLoader(ROWS, batch_sampler=batches, num_workers=workers), sampler


def streamed(workers):
    stream = datasets.Dataset.from_dict({"x": ROWS}).to_iterable_dataset(num_shards=24)
    stream = stream.shuffle(seed=0, buffer_size=1)
    return StatefulDataLoader(stream, 8, num_workers=workers), stream


def end_workers(loader):
    """Left to the garbage collector, each would take five seconds of some later test."""
    loader.load_state_dict({})


def batches_seen(root, build, workers, stop, *, counts_steps, after_the_loop=False):
    """The epoch is worked out from the step, or else is the one that the sampler was saved with."""
    torch.manual_seed(0)
    (loader, seeded), seen = build(workers), []
    with Checkpoints(root, {"data": loader}) as checkpoints:
        step = checkpoints.resume()
        while step < stop:
            if seeded is not None and counts_steps:
                seeded.set_epoch(step // BATCHES)
            for batch in loader:
                seen.append((str(batch), torch.rand(()).item()))
                if (step := step + 1) == stop and not after_the_loop:
                    break
            else:
                if seeded is not None and not counts_steps:
                    seeded.set_epoch(seeded.epoch + 1)
        checkpoints.save(step)
    end_workers(loader)
    return seen


DISTRIBUTED = [distributed, stateful_distributed, within_a_batch_sampler]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("build", "counts_steps"),
    [(each, False) for each in (shuffled, with_a_generator, streamed, *DISTRIBUTED)]
    + [(each, True) for each in DISTRIBUTED],
)
def test_a_loader_resumes_within_an_epoch_at_its_last_batch_and_after_it(
    tmp_path, build, counts_steps, workers
):
    def run(name, stop, **options):
        return batches_seen(
            tmp_path / name, build, workers, stop, counts_steps=counts_steps, **options
        )

    unbroken = run("a", 14)
    assert len({batch for batch, _ in unbroken}) == 14
    parts = [run("b", stop, after_the_loop=stop == 9) for stop in (4, 4, 5, 6, 9, 10, 14)]
    assert [each for part in parts for each in part] == unbroken


def save_after(root, loader, count):
    list(zip(range(count), loader, strict=False))
    with Checkpoints(root, {"data": loader}) as checkpoints:
        checkpoints.save(count)
    end_workers(loader)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_position_past_the_end_is_refused_with_the_way_out(tmp_path, shuffle, workers):
    save_after(tmp_path, StatefulDataLoader(range(40), 4, shuffle, num_workers=workers), 8)
    smaller = StatefulDataLoader(range(20), 4, shuffle, num_workers=workers)
    with pytest.raises(CheckpointError, match=r"had 10 batches an epoch, and now has 5.*afresh"):
        Checkpoints(tmp_path, {"data": smaller}).resume()


def test_data_of_another_length_is_refused_until_it_is_restarted(tmp_path):
    save_after(tmp_path, StatefulDataLoader(range(40), 4), 2)
    checkpoints = Checkpoints(tmp_path, {"data": (loader := StatefulDataLoader(range(20), 4))})
    with pytest.raises(CheckpointError, match=r'had 10 .* now has 5.* restart=\["data"\]'):
        checkpoints.resume()
    assert checkpoints.resume(restart=["data"]) == 2
    assert torch.cat(list(loader)).tolist() == list(range(20))


class Private(data.SequentialSampler):
    def set_epoch(self, epoch):
        self._epoch = epoch


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (data.RandomSampler(ROWS), "RandomSampler, which forgets its order"),
        (data.WeightedRandomSampler([1] * 24, 24), "WeightedRandomSampler, which forgets"),
        (Private(ROWS), "Private, whose epoch cannot be read"),
    ],
)
def test_a_sampler_that_forgets_its_order_resumes_only_between_epochs(tmp_path, sampler, message):
    def resume_after(count):
        save_after(tmp_path / str(count), StatefulDataLoader(ROWS, 4, sampler=sampler), count)
        loader = StatefulDataLoader(ROWS, 4, sampler=sampler)
        return Checkpoints(tmp_path / str(count), {"data": loader}).resume()

    with pytest.raises(CheckpointError, match=rf'{message}.*restart=\["data"\]'):
        resume_after(2)
    assert [resume_after(6), resume_after(7)] == [6, 7]


def test_a_loader_of_another_kind_is_refused(tmp_path):
    kinds = [StatefulDataLoader, DataLoader]
    for then, now in (kinds, kinds[::-1]):
        with Checkpoints(tmp_path / then.__name__, {"data": (first := then(ROWS, 4))}) as saves:
            next(iter(first))
            saves.save(1)
        with pytest.raises(CheckpointError, match=r'restart=\["data"\]'):
            Checkpoints(tmp_path / then.__name__, {"data": now(ROWS, 4)}).resume()


def test_torchs_loader_is_refused_with_the_name_of_ours(tmp_path):
    with pytest.raises(CheckpointError, match=r"cannot save its position.*stepwell\.DataLoader"):
        Checkpoints(tmp_path, {"data": data.DataLoader(ROWS)})


def test_a_checkpoint_that_has_only_the_position_still_resumes(tmp_path):
    class Position:
        def __init__(self, loader):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    (loader, sampler), (again, its_sampler) = distributed(0), distributed(0)
    sampler.set_epoch(2), its_sampler.set_epoch(2)
    next(batches := iter(loader))
    Checkpoints(tmp_path, {"data": Position(loader)}).save(1)
    with pytest.warns(StepwellWarning, match="whose epoch this checkpoint lacks"):
        Checkpoints(tmp_path, {"data": again}).resume()
    assert str(list(again)) == str([next(batches), next(batches)])
