"""Validation loss of a small language model under AdamW at each precision.

Runs of one seed share their initial weights and their batches, so only the optimizer differs.
"""

import argparse
import ast
import multiprocessing
import statistics
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

import stepwell
from benchmarks.harness import machine, table

BASELINE, PLAIN = "fp32 (torch)", "plain bf16 (torch)"
BITS = {"8/24": (8, 24), "4/16": (4, 16)}
TARGETS = {"8/24": "0.5%", "4/16": "1%"}
WAYS = [BASELINE, *BITS, PLAIN]
WIDTH, LAYERS, HEADS, LENGTH, BATCH = 128, 2, 4, 64, 16
PEAK_RATE, EVALUATIONS = 2e-3, 10


@cache
def corpus() -> tuple[Tensor, Tensor]:
    """The docstrings of Python's standard library as bytes, one in twenty held out."""
    root, texts = Path(sysconfig.get_path("stdlib")), {}
    for path in sorted(root.rglob("*.py")):
        if {"site-packages", "test", "tests", "lib2to3"}.isdisjoint(path.relative_to(root).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    texts[" ".join((ast.get_docstring(node) or "").split())] = None
    parts: tuple[list[str], list[str]] = [], []
    for index, text in enumerate(texts):
        parts[index % 20 == 0].append(text)
    training, held_out = (list("\n".join(part).encode(errors="replace")) for part in parts)
    return torch.tensor(training), torch.tensor(held_out)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        for table_ in (self.tokens, self.places):
            nn.init.normal_(table_.weight, std=0.1)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(rows[:, :-1]) + self.places.weight))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def loss_of(model: Model, rows: Tensor) -> Tensor:
    """Products run in fp32 for every way; weights and gradients keep their dtype."""
    widened = {name: param.float() for name, param in model.named_parameters()}
    return torch.func.functional_call(model, widened, rows)


@dataclass(frozen=True)
class Run:
    way: str
    beta2: float
    seed: int
    steps: int


def train(run: Run) -> list[float]:
    """The validation loss after each tenth of the run."""
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    model = Model().bfloat16().to(torch.float32 if run.way == BASELINE else torch.bfloat16)
    state_bits, master_bits = BITS.get(run.way, (32, 32))
    options = {"lr": PEAK_RATE, "betas": (0.9, run.beta2), "weight_decay": 0.1}
    bits = {"state_bits": state_bits, "master_bits": master_bits, "seed": run.seed}
    schedule = {
        "name": "cosine",
        "total_steps": run.steps,
        "warmup_ratio": 0.05,
        "min_lr_ratio": 0.1,
    }
    recipe = {"optimizer": options | bits, "schedule": schedule, "clip": {"norm": 1}}
    optimizer = None
    if run.way not in BITS:
        matrices, rest = (
            [p for p in model.parameters() if (p.dim() > 1) == m] for m in (True, False)
        )
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, **options)
    with warnings.catch_warnings(action="ignore", category=stepwell.StepwellWarning):  # plain bf16
        stepper = stepwell.Stepper(model, recipe, optimizer=optimizer)

    training, held_out = (tokens.unfold(0, LENGTH + 1, 1) for tokens in corpus())
    losses = []
    while not stepper.done:
        stepper.backward(loss_of(model, training[torch.randint(len(training), (BATCH,))]))
        if stepper.step().step % (run.steps // EVALUATIONS) == 0:
            with torch.no_grad():
                batches = held_out[:: 2 * LENGTH].split(64)
                total = sum(loss_of(model, rows).item() * len(rows) for rows in batches)
            losses.append(total / sum(map(len, batches)))
    print(f"{run}: {losses[-1]:.4f}", file=sys.stderr)
    return losses


def plot(panels: dict[str, tuple[int, dict[str, list[float]]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(panels), 3.2), layout="constrained")
    for axes, (title, (steps, curves)) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        at = [steps * (index + 1) // EVALUATIONS for index in range(EVALUATIONS)]
        axes.axhline(0, color="grey", linewidth=0.8)
        for way in WAYS[1:]:
            pairs = zip(curves[way], curves[BASELINE], strict=True)
            axes.plot(at, [100 * (ours / base - 1) for ours, base in pairs], ".-", label=way)
        axes.set(title=title, xlabel="update")
    figure.axes[0].set_ylabel("validation loss over fp32 AdamW's, %")
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--long-steps", type=int, default=4000, help="0 leaves the long run out")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("docs/precision.png"))
    options = parser.parse_args()
    settings = [(beta2, range(3), options.steps) for beta2 in (0.95, 0.999)]
    settings += [(0.999, range(1), options.long_steps)] if options.long_steps else []
    runs = [Run(w, b, seed, steps) for b, seeds, steps in settings for w in WAYS for seed in seeds]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = dict(zip(runs, pool.map(train, runs, chunksize=1), strict=True))

    rows, panels = [], {}
    for beta2, seeds, steps in settings:
        curves = {w: [results[Run(w, beta2, seed, steps)] for seed in seeds] for w in WAYS}
        means = {w: list(map(statistics.mean, zip(*curves[w], strict=True))) for w in WAYS}
        panels[f"beta2 {beta2}, {len(seeds)} seed{'s' * (len(seeds) > 1)}"] = steps, means
        row = [beta2, steps, len(seeds), f"{means[BASELINE][-1]:.4f}"]
        for way in WAYS[1:]:
            gaps = [a[-1] / b[-1] - 1 for a, b in zip(curves[way], curves[BASELINE], strict=True)]
            spread = f" ({min(gaps):+.2%} to {max(gaps):+.2%})" if len(gaps) > 1 else ""
            row.append(f"{means[way][-1] / means[BASELINE][-1] - 1:+.2%}{spread}")
        rows.append(row)
    print(machine("torch"))
    size = sum(param.numel() for param in Model().parameters())
    print(
        f"{size:,} parameters; {len(corpus()[0]):,} bytes of text, {len(corpus()[1]):,} held out\n"
    )
    names = [f"{way} (target {TARGETS[way]})" if way in TARGETS else way for way in WAYS]
    table(["beta2", "Updates", "Seeds", *names], rows)
    plot(panels, options.plot)


if __name__ == "__main__":
    main()
