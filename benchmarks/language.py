"""The small byte-level language model and the text that the benchmarks of loss train it on."""

import ast
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, LENGTH = 128, 2, 4, 64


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
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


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
