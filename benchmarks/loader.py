"""The data loader: its throughput beside torch's, the time of a resume, and its memory."""

import tracemalloc
from collections import deque
from functools import partial
from itertools import islice

import torch
from accelerate import skip_first_batches
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell
from benchmarks.harness import side_by_side, table, timing_options

BATCH, LARGE = 32, 10_000_000


class Tokens(data.Dataset):
    """Windows of one long array, as in pretraining."""

    tokens = torch.randint(50_000, (20_000 + 1024,))

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.tokens[index : index + 1024]}


class Images(data.Dataset):
    """A random crop and flip of 32x32 pictures."""

    images = torch.randint(256, (4000, 3, 40, 40), dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = torch.randint(9, (2,)).tolist()
        image = self.images[index, :, top : top + 32, left : left + 32]
        return (image.flip(2) if torch.rand(()) < 0.5 else image) / 255, index


def throughput(rounds: int) -> None:
    datasets = {
        "Rows of a `TensorDataset`": data.TensorDataset(
            torch.randn(20_000, 16), torch.ones(20_000)
        ),
        "Windows of 1,024 tokens": Tokens(),
        "Augmented pictures": Images(),
    }
    rows = []
    for name, dataset in datasets.items():
        for workers in (0, 1):
            loaders = {
                kind.__module__: kind(dataset, BATCH, True, num_workers=workers)
                for kind in (stepwell.DataLoader, data.DataLoader)
            }
            ways = {key: partial(deque, each, 0) for key, each in loaders.items()}
            ours, theirs = side_by_side(ways, rounds).values()
            rows.append([name, workers, ours, theirs, f"{theirs.median / ours.median:.2f}x"])
    table(["An epoch of", "Workers", "ms", "torch's ms", "Speed"], rows)


def resuming(rounds: int) -> None:
    used = LARGE * 9 // 10 // BATCH

    def ours(state: dict | None = None) -> stepwell.DataLoader:
        loader = stepwell.DataLoader(range(LARGE), BATCH, True)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    def torchdatas(state: dict | None = None) -> StatefulDataLoader:
        loader = StatefulDataLoader(range(LARGE), BATCH, True)
        loader.load_state_dict(state or {})
        return loader

    states = {}
    for build in (ours, torchdatas):
        deque(islice(loader := build(), used), 0)
        states[build] = loader.state_dict()
    torchs = partial(data.DataLoader, range(LARGE), BATCH, True)
    ways = {
        "stepwell": (ours, partial(ours, states[ours])),
        "torchdata": (torchdatas, partial(torchdatas, states[torchdatas])),
        "Accelerate's `skip_first_batches`": (torchs, lambda: skip_first_batches(torchs(), used)),
    }
    rows = []
    for name, builders in ways.items():
        firsts = {str(at): lambda b=b: next(iter(b())) for at, b in enumerate(builders)}
        rows.append([name, *side_by_side(firsts, rounds).values()])
    table(["ms to the first batch of 10 million samples", "At the start", "Resumed at 90%"], rows)


def memory() -> None:
    peaks = []
    for size in (LARGE // 10, LARGE):
        tracemalloc.start()
        loader = stepwell.DataLoader(range(size), BATCH, True)
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            next(iter(loader))
            loader.state_dict()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    growth = (peaks[1] - peaks[0]) / (LARGE - LARGE // 10)
    table(["Samples", "Peak memory, bytes a sample"], [["1 to 10 million", f"{growth:.1f}"]])


def main() -> None:
    rounds = timing_options(__doc__, 9).rounds
    throughput(rounds)
    resuming(rounds // 3)
    memory()


if __name__ == "__main__":
    main()
