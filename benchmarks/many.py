"""How building and reading an optimizer grows with the number of its tensors and groups."""

import time
from collections.abc import Callable

import torch
from torch import nn

import stepwell
from benchmarks.harness import machine, table

COUNTS = 1_000, 10_000


def seconds(work: Callable[[], object]) -> float:
    """The least of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def costs(count: int, *, grouped: bool) -> dict[str, float]:
    params = [nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16)) for _ in range(count)]

    def build() -> stepwell.AdamW:
        groups = [{"params": [param]} for param in params] if grouped else [{"params": params}]
        return stepwell.AdamW(groups, ema_decay=0.9)

    optimizer = build()
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()

    def swap() -> None:
        with optimizer.averaged():
            pass

    return {
        "Building": seconds(build),
        "`master` of each": seconds(lambda: list(map(optimizer.master, params))),
        "`averaged`": seconds(swap),
        "`torch_state_dict`": seconds(optimizer.torch_state_dict),
    }


def main() -> None:
    print(machine())
    rows = []
    for label, grouped in (("One group", False), ("A group for each", True)):
        few, many = (costs(count, grouped=grouped) for count in COUNTS)
        for name in few:
            times = (f"{1000 * each[name]:,.0f}" for each in (few, many))
            rows.append([label, name, *times, f"{many[name] / few[name]:.1f}x"])
    table(["Groups", "Call", *(f"ms for {count:,} tensors" for count in COUNTS), "Growth"], rows)


if __name__ == "__main__":
    main()
