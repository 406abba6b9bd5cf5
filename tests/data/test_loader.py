"""`DataLoader` gives the same global batches however a run is divided, stopped and resumed."""

import pickle
import random
from collections import Counter, namedtuple
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits
from torch.utils import data

from stepwell import (
    CheckpointError,
    Checkpoints,
    DataLoader,
    RollBack,
    Stepper,
    StepwellWarning,
    Topology,
    TrainingError,
)
from stepwell.stepper.window import terms_in


class Place(Topology):
    """One of several ranks, in this process."""

    def __init__(self, rank, ranks):
        super().__init__()
        self._data = ranks, rank


def on_ranks(ranks, dataset, *arguments, state=None, **options):
    loaders = [
        DataLoader(dataset, *arguments, topology=Place(rank, ranks), **options)
        for rank in range(ranks)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def epochs_of(size, seed, count):
    """The documented order."""
    orders = [np.arange(size, dtype=np.min_scalar_type(size)) for _ in range(count)]
    for epoch, order in enumerate(orders):
        np.random.default_rng([seed, epoch]).shuffle(order)
    return [order.tolist() for order in orders]


DIVISIONS = [(r, b) for r in (1, 2, 3, 4, 6, 12) for b in (1, 2, 3, 4, 6, 12) if 12 % (r * b) == 0]


@given(
    size=st.integers(1, 60),
    seed=st.integers(0, 2**40),
    legs=st.lists(st.tuples(st.sampled_from(DIVISIONS), st.integers(0, 5)), min_size=1, max_size=5),
)
def test_any_ranks_and_stops_give_the_global_batches_of_an_unbroken_run(size, seed, legs):
    seen, state = [], None
    for (ranks, batch_size), steps in legs:
        loaders = on_ranks(ranks, range(size), batch_size, True, seed=seed, state=state)
        assert len(set(map(len, loaders))) == 1
        updates = (each.windows(12 // ranks // batch_size) for each in loaders)
        for windows in islice(zip(*updates, strict=True), steps):
            rounds = zip(*windows, strict=True)
            seen.append([index for each in rounds for index in torch.cat(each).tolist()])
        states = [loader.state_dict() for loader in loaders]
        state = states[0]
        assert states == [state] * ranks
    orders = epochs_of(size, seed, len(seen))
    assert (
        seen == [order[at : at + 12] for order in orders for at in range(0, size, 12)][: len(seen)]
    )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_unshuffled_in_one_process_it_is_torchs(batch_size, drop_last):
    rows = [{"x": torch.full((2,), i), "name": str(i), "pair": (i, 0.5)} for i in range(10)]
    options = {"batch_size": batch_size, "drop_last": drop_last and batch_size is not None}
    ours, theirs = DataLoader(rows, **options), data.DataLoader(rows, **options)
    assert len(ours) == len(theirs)
    assert_same_bits([list(ours), list(ours)], [list(theirs)] * 2)
    assert ours.epoch == 2


def test_drop_last_drops_only_a_short_round():
    batches = [[b.tolist() for b in each] for each in on_ranks(2, range(11), 2, drop_last=True)]
    assert batches == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    with pytest.raises(TrainingError, match="no batch, with 3 samples"):
        list(DataLoader(range(3), 4, shuffle=True, drop_last=True))


Pair = namedtuple("Pair", "x name")


@dataclass
class Record:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("sample", "collate", "empty"),
    [
        (torch.ones(3), None, torch.ones(0, 3)),
        ((torch.ones(3),), None, [torch.ones(0, 3)]),
        (Pair(1.0, "a"), None, Pair(torch.ones(0).double(), ())),
        ({"x": {"y": 1}, "name": "a"}, None, {"x": {"y": torch.ones(0).long()}, "name": []}),
        ("text", list, []),
        (torch.ones(3), lambda rows: Record(torch.stack(rows)), Record(torch.ones(0, 3))),
        (
            {"input_ids": torch.tensor([4, 5]), "labels": torch.tensor([4, 5])},
            None,
            {"input_ids": torch.tensor([[4, 5]]), "labels": torch.tensor([[-100, -100]])},
        ),
    ],
)
def test_a_rank_without_a_sample_gets_a_batch_that_weighs_nothing(sample, collate, empty):
    first, second = map(list, on_ranks(2, [sample] * 3, 1, collate_fn=collate))
    assert_same_bits(second[-1], empty)
    assert (len(first), len(second), terms_in(first[-1]), terms_in(second[-1])) == (2, 2, 1, 0)


def test_a_batch_that_cannot_be_empty_is_refused():
    with pytest.raises(TrainingError, match="an empty set; give drop_last=True"):
        list(on_ranks(2, range(3), 1, collate_fn=set)[1])


class Augmented(data.Dataset):
    """Below `quiet`, a sample draws nothing."""

    def __init__(self, size=12, quiet=0):
        self.size, self.quiet, self.reads = size, quiet, Counter()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads[index] += 1
        if index < self.quiet:
            return torch.tensor([index, 0, 0, 0.0])
        return torch.tensor([index, random.gauss(), np.random.normal(), torch.rand(()).item()])


def draws():
    return random.gauss(), np.random.normal(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def by_index(loaders):
    rows = torch.cat([batch for loader in loaders for batch in loader])
    return rows[rows[:, 0].argsort()]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: data.Subset(rows, range(12))])
def test_augmentation_follows_from_the_seed_the_epoch_and_the_sample(wrap):
    first, second = (by_index([loader]) for loader in [DataLoader(wrap(Augmented()), 5, True)] * 2)
    seed_all(7)
    assert_same_bits(by_index(on_ranks(3, wrap(Augmented()), 2)), first)
    assert_same_bits(by_index([DataLoader(wrap(Augmented()), 3, True, num_workers=2)]), first)
    other = by_index([DataLoader(wrap(Augmented()), 5, seed=1)])
    assert torch.cat([first, second, other])[:, 1:].unique().numel() == 3 * 12 * 3


def test_a_dataset_that_draws_only_now_and_then_is_seeded_as_well():
    late = by_index([DataLoader(rows := Augmented(200, quiet=190), 8)])
    assert_same_bits(late[190:], by_index([DataLoader(Augmented(200), 8)])[190:])
    assert rows.reads.total() == 200 + 8


@pytest.mark.parametrize("quiet", [0, 200])
def test_the_trainings_generators_are_left_alone(quiet):
    def noisy(rows):
        return torch.stack(rows) + sum(draws())

    seed_all(0)
    expected = [draws() for _ in range(25)]
    seed_all(0)
    assert [
        draws() for _ in DataLoader(Augmented(200, quiet), 8, True, collate_fn=noisy)
    ] == expected


def test_a_resume_reads_nothing_twice_and_a_random_collator_goes_on_exactly():
    def build():
        return DataLoader(Augmented(), 2, True, collate_fn=lambda r: torch.stack(r) + sum(draws()))

    first, second, unbroken = build(), build(), list(build())
    used = list(islice(first, 4))
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert_same_bits([*used, *second], unbroken)
    assert first.dataset.reads + second.dataset.reads == Counter(range(12))


def test_a_loader_in_use_can_be_pickled():
    next(iter(loader := DataLoader(Augmented(), 2, True)))
    assert_same_bits(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_a_dataset_that_reads_whole_batches_is_asked_for_them():
    class Table:
        asked = 0

        def __len__(self):
            return 200

        def __getitems__(self, indices):
            self.asked += 1
            return torch.tensor(indices) + torch.rand(())

    table = Table()
    first, second = (list(DataLoader(table, 50, collate_fn=lambda rows: rows)) for _ in range(2))
    assert_same_bits(first, second)
    assert (table.asked, torch.cat(first).long().tolist()) == (8, list(range(200)))


SAMPLERS = {
    "random": lambda: {"batch_size": 2, "sampler": data.RandomSampler(range(12))},
    "weighted": lambda: {
        "batch_size": 2,
        "sampler": data.WeightedRandomSampler([1, 5] * 6, 15, generator=torch.Generator()),
    },
    "batches": lambda: {
        "batch_sampler": data.BatchSampler(data.RandomSampler(range(12)), 2, False)
    },
}


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_any_sampler_is_divided_and_resumed(options):
    loader = DataLoader(Augmented(), **options())
    first, second = torch.cat(list(loader)), torch.cat(list(loader))
    assert first[:, 0].tolist() != second[:, 0].tolist()
    assert first[:, 1].unique().numel() == len(first)
    seed_all(3)
    (loader := DataLoader(Augmented(), **options())).set_epoch(1)
    used = list(islice(loader, 1))
    rest = zip(*on_ranks(2, Augmented(), state=loader.state_dict(), **options()), strict=True)
    assert_same_bits(torch.cat([*used, *(batch for each in rest for batch in each)]), second)


def test_a_save_at_an_epochs_last_batch_goes_on_with_a_whole_epoch(tmp_path):
    def run(stop):
        loader, seen = DataLoader(range(6), 2, True), []
        with Checkpoints(tmp_path, {"data": loader}) as checkpoints:
            step = checkpoints.resume()
            for _ in range(loader.epoch, 3):
                for batch in loader:
                    seen, step = seen + batch.tolist(), step + 1
                    if step == stop:
                        checkpoints.save(step)
                        return seen
        return seen

    assert [run(3), run(6), run(None)] == epochs_of(6, 0, 3)


def test_after_a_break_training_goes_on_and_an_evaluation_starts_over(tmp_path):
    shuffled, evaluated, saved = (
        DataLoader(range(9), 1, True),
        DataLoader(range(9)),
        DataLoader(range(9)),
    )
    Checkpoints(tmp_path, {"data": saved})
    taken = [[int(next(iter(each))) for _ in range(3)] for each in (shuffled, evaluated, saved)]
    assert taken == [epochs_of(9, 0, 1)[0][:3], [0, 0, 0], [0, 1, 2]]


def test_a_loop_follows_a_loaded_position_and_refuses_a_second_loop():
    loader = DataLoader(range(5), 1, True)
    loop, order = iter(loader), epochs_of(5, 0, 1)[0]
    next(loop)
    state = loader.state_dict()
    next(loop), next(loop)
    loader.load_state_dict(state)
    assert list(map(int, loop)) == order[1:]
    next(loop := iter(loader)), next(iter(loader))
    with pytest.raises(TrainingError, match="make a second loader"):
        next(loop)


def note_worker(worker):
    data.get_worker_info().dataset.quiet = 99


def test_workers_that_persist_see_the_users_dataset_and_each_epochs_order():
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": note_worker}
    loader = DataLoader(Augmented(), 5, True, **options)
    rows = torch.cat([next(iter(loader)), *loader, *loader])
    assert rows[:, 0].view(2, 12).tolist() == epochs_of(12, 0, 2)
    assert not rows[:, 1:].any()


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"dataset": range(9)}, "a length of 8, and now has 9"),
        ({"seed": 1}, "its seed was 0, and is now 1"),
        ({"shuffle": False}, "`shuffle` or the sampler has changed"),
    ],
)
def test_another_order_is_refused_within_an_epoch_only(tmp_path, changed, cause):
    options = {"dataset": range(8), "batch_size": 4, "shuffle": True}
    with Checkpoints(tmp_path, {"data": (loader := DataLoader(**options))}) as checkpoints:
        within, between = (checkpoints.save(step) for step, _ in enumerate(loader, 1))
    checkpoints = Checkpoints(tmp_path, {"data": (loader := DataLoader(**options | changed))})
    with pytest.raises(CheckpointError, match=rf'{cause}.*restart=\["data"\]'):
        checkpoints.resume(within)
    assert (checkpoints.resume(between), loader.epoch, loader.position) == (2, 1, 0)


class Stream(data.IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": Stream()}, "for a stream, use torchdata's"),
        ({"sampler": data.DistributedSampler(range(4), 2, 0)}, "give shuffle=True in place of"),
        ({"sampler": iter(range(4))}, "has no length"),
        ({"seed": -1}, "seed=-1"),
        ({"in_order": False}, "in_order=False"),
        ({"topology": 2}, "give a stepwell.Topology"),
    ],
)
def test_what_cannot_have_a_position_is_refused(options, message):
    with pytest.raises(TrainingError, match=message):
        DataLoader(**{"dataset": range(4)} | options)


def test_a_roll_back_leaves_the_data_going_on(tmp_path):
    model, loader, seen = torch.nn.Linear(1, 1), DataLoader(range(8), 1, True), []
    stepper = Stepper(model, {})
    state = {"model": model, "stepper": stepper, "data": loader}
    checkpoints = Checkpoints(tmp_path, state, every=2, roll_back=RollBack(after=1))
    with checkpoints, pytest.warns(StepwellWarning, match="rolled back to checkpoint-2"):
        for index in loader:
            seen.append(int(index))
            stepper.backward(model(torch.ones(1)).sum() * (torch.nan if len(seen) == 3 else 1))
            checkpoints.save_if_due(stepper.step().step)
    assert (seen, stepper.step_count) == (epochs_of(8, 0, 1)[0], 7)
