"""Clipping and one AdamW update on a GPU, beside torch's ways and whichever peers are installed."""

import argparse
import gc
import importlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import stepwell
from benchmarks.harness import Shape, Timing, clip_then_step, llama_shapes, master_copies, table

MODELS = {
    "1B": llama_shapes(layers=18, hidden=2048, mlp=5632, vocabulary=50_000),
    "LoRA": [(16, 4096), (4096, 16)] * 224,
}
PEERS = {
    "FlashOptim": ("flashoptim", "FlashAdamW"),
    "torchao 8-bit": ("torchao.optim", "AdamW8bit"),
    "bitsandbytes 8-bit": ("bitsandbytes.optim", "AdamW8bit"),
}
FP32, BF16 = torch.float32, torch.bfloat16


@dataclass(frozen=True)
class Way:
    dtype: torch.dtype
    build: Callable[[list[Tensor]], Callable[[], object]]
    traffic: float | None = None
    """The bytes that it must move for each parameter."""
    against: str | None = None
    target: str = ""
    offloaded: float | None = None
    """The bytes for each parameter that it must move over the host link, in each direction."""


def ways() -> dict[str, Way]:
    def ours(**bits: object) -> Callable[[list[Tensor]], Callable[[], object]]:
        return lambda p: stepwell.AdamW(p, max_grad_norm=1.0, backend="triton", **bits).step

    def peer(module: str, name: str) -> Callable[[list[Tensor]], Callable[[], object]]:
        return lambda p: clip_then_step(getattr(importlib.import_module(module), name)(p, lr=1e-3))

    fused, copies = "clip_grad_norm_, fused AdamW", "master copies, fused AdamW"
    return {
        fused: Way(FP32, lambda p: clip_then_step(torch.optim.AdamW(p, fused=True)), 40),
        copies: Way(BF16, lambda p: master_copies(p, fused=True), 52),
        "stepwell fp32": Way(FP32, ours(), 32, fused, "1.3x, 85%; LoRA 2x"),
        "stepwell 32/32": Way(BF16, ours(), 28, copies, "2.5x, 85%"),
        "stepwell 8/24": Way(BF16, ours(state_bits=8, master_bits=24), 14.25, fused, "over 1x"),
        "stepwell 4/16": Way(BF16, ours(state_bits=4, master_bits=16), 11.25, fused),
        "stepwell 32/32, offloaded": Way(BF16, ours(state_device="cpu"), None, fused, "70%", 10),
        "stepwell 8/24, offloaded": Way(
            BF16, ours(state_bits=8, master_bits=24, state_device="cpu"), None, fused, "70%", 3.125
        ),
        **{
            name: Way(BF16, peer(*place), against=fused)
            for name, place in PEERS.items()
            if find_spec(place[0].partition(".")[0])
        },
    }


def timed(step: Callable[[], object], rounds: int, device: str) -> Timing:
    """From an idle device to an idle device, so the host's share of a step is included."""
    synchronize, seconds = torch.get_device_module(device).synchronize, []
    warmup = 3 if device == "cuda" else 0
    for _ in range(rounds + warmup):
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return Timing(seconds[warmup:])


def measure(way: Way, shapes: list[Shape], rounds: int, device: str) -> tuple[Timing, int | None]:
    """Its time and its peak memory, weights and gradients included. It runs alone for that."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    params: list[Tensor] = []
    for shape in shapes:
        params.append(nn.Parameter(torch.randn(shape, dtype=way.dtype, device=device).mul_(0.02)))
        params[-1].grad = torch.randn_like(params[-1]).mul_(1e-3)
    timing = timed(way.build(params), rounds, device)
    return timing, torch.cuda.max_memory_allocated() if device == "cuda" else None


def copy_rate(elements: int, rounds: int, device: str) -> float:
    source, target = (torch.ones(elements, device=device) for _ in range(2))
    return 2 * source.nbytes / timed(lambda: target.copy_(source), rounds, device).median


def link_rates(elements: int, device: str) -> tuple[float, float]:
    """Bytes a second from pinned memory to the card alone, and each way when both ways run."""
    if device == "cpu":
        return (copy_rate(elements, 2, device),) * 2
    hosts = [torch.ones(elements).pin_memory() for _ in range(2)]
    cards, stream = [host.to(device) for host in hosts], torch.cuda.Stream()

    def up() -> None:
        cards[0].copy_(hosts[0], non_blocking=True)

    def both() -> None:
        up()
        with torch.cuda.stream(stream):
            hosts[1].copy_(cards[1], non_blocking=True)

    alone, duplex = (hosts[0].nbytes / timed(way, 5, device).median for way in (up, both))
    return alone, duplex


def rows_for(
    model: str, shapes: list[Shape], rate: float, link: float, rounds: int, device: str
) -> list[list[object]]:
    count = sum(torch.Size(shape).numel() for shape in shapes)
    rows, medians = [], {}
    for name, way in ways().items():
        try:
            timing, peak = measure(way, shapes, min(rounds, 4) if way.offloaded else rounds, device)
        except Exception as error:  # a peer's failure is a result
            if name not in PEERS:
                raise
            rows.append([model, name, f"failed: {type(error).__name__}: {error}".split("\n")[0]])
            continue
        medians[name] = timing.median
        memory = "" if peak is None else f"{peak / 2**30:.2f}"
        share = f"{way.traffic * count / timing.median / rate:.0%}" if way.traffic else ""
        if way.offloaded:
            share = f"{way.offloaded * count / timing.median / link:.0%} of the link"
        ratio = f"{medians[way.against] / timing.median:.2f}x {way.against}" if way.against else ""
        rows.append([model, name, timing, memory, share, ratio, way.target])
        print(*rows[-1], sep="; ", file=sys.stderr, flush=True)  # a run cut short keeps its rows
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--smoke", action="store_true", help="tiny shapes, for Triton's interpreter"
    )
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.smoke:
        parser.error("torch sees no GPU")
    models = {"smoke": [(64, 64), (8,)]} if options.smoke else MODELS
    rate = copy_rate(2**16 if options.smoke else 2**29, options.rounds, device)
    one_way, link = link_rates(2**16 if options.smoke else 2**27, device)
    rows = [
        row
        for model, shapes in models.items()
        for row in rows_for(model, shapes, rate, link, options.rounds, device)
    ]
    card = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    absent = ", ".join(name for name in PEERS if name not in ways()) or "none"
    print(f"{card}; torch {torch.__version__}, triton {version('triton')}")
    print(f"host link {one_way / 1e9:.1f} GB/s one way, and {link / 1e9:.1f} each way at once")
    print(f"copy rate {rate / 1e9:,.0f} GB/s; peers not installed: {absent}\n")
    table(["Shapes", "Way", "ms", "Peak GiB", "Of copy rate", "Speed", "Target"], rows)


if __name__ == "__main__":
    main()
