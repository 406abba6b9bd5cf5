"""What the benchmarks share: model shapes, interleaved timing and the machine's description."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
RESULTS = Path("runs/bench")


def llama_shapes(
    layers: int = 12, hidden: int = 512, mlp: int = 1408, vocabulary: int = 26_000
) -> list[Shape]:
    """A Llama with tied embeddings; by default 110 tensors and 52M parameters."""
    attention = [(hidden, hidden)] * 4
    block = [*attention, (mlp, hidden), (mlp, hidden), (hidden, mlp), (hidden,), (hidden,)]
    return [(vocabulary, hidden), *block * layers, (hidden,)]


def parameters(shapes: list[Shape], dtype: torch.dtype) -> list[Tensor]:
    """Seeded weights and gradients. The gradient norm is above 1, so clipping has work to do."""
    generator = torch.Generator().manual_seed(0)
    params: list[Tensor] = []
    for shape in shapes:
        param = nn.Parameter((torch.randn(shape, generator=generator) * 0.02).to(dtype))
        param.grad = (torch.randn(shape, generator=generator) * 1e-3).to(dtype)
        params.append(param)
    return params


def clip_then_step(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def fused(shapes: list[Shape]) -> Callable[[], None]:
    return clip_then_step(torch.optim.AdamW(parameters(shapes, torch.float32), fused=True))


def master_copies(
    params: list[Tensor], fused: bool | None, reuse: bool = False
) -> Callable[[], None]:
    """The usual bf16 recipe. With `reuse` it keeps its fp32 gradients, for 4 more bytes each."""
    masters = [param.detach().float().requires_grad_() for param in params]
    update = clip_then_step(torch.optim.AdamW(masters, fused=fused))

    @torch.no_grad()
    def step() -> None:
        for master, param in zip(masters, params, strict=True):
            if master.grad is None:
                master.grad = param.grad.float()
            else:
                master.grad.copy_(param.grad)
        update()
        for master, param in zip(masters, params, strict=True):
            param.copy_(master)
            if not reuse:
                master.grad = None

    return step


def timing_options(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=rounds)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    return options


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        median, low, high = (
            f"{each * 1e3:.{1 if self.median >= 0.01 else 2 if self.median >= 0.001 else 3}f}"
            for each in (self.median, low, high)
        )
        return f"{median} ({low}-{high})"


def side_by_side(ways: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Time each way once a round, so that all see the same machine. Two rounds warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 2):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing(times[2:]) for name, times in seconds.items()}


def peak_growth(work: Callable[[], object]) -> int:
    """The bytes by which `work` raises this process's resident memory at most. Linux only."""

    def status(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    versions = ", ".join(
        [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)]
    )
    return f"{processor} ({capability}), {torch.get_num_threads()} threads; {versions}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown. A benchmark's tables are what the manual publishes of it."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
