"""Helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SHAPES = [(37, 19), (5,), (), (0, 3), (2, 3, 4, 5)]


def parameters(dtype=torch.float32, shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def wide_copies(params):
    """What torch's optimizer should be given to stand for the masters."""
    wide = [p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in params]
    return [nn.Parameter(copy) for copy in wide]


def set_gradients(step, params, *others, scale=1.0):
    """Seeded gradients in `params`' dtypes, and the same values for the lists in `others`."""
    generator = torch.Generator().manual_seed(1000 + step)
    for param, *copies in zip(params, *others, strict=True):
        grad = (torch.randn(param.shape, generator=generator) * scale).to(param.dtype)
        for each in (param, *copies):
            each.grad = grad.to(each.device, each.dtype, copy=True)


def run(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        set_gradients(step, params)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """A copy of every weight and state tensor."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        {
            "weight": p.detach().clone(),
            **{k: v.clone() for k, v in optimizer.state.get(p, {}).items()},
        }
        for p in params
    ]


def assert_same_bits(actual, expected, path="value"):
    """Nested data is equal in type and value, and tensors in dtype, shape and every bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert raw_bytes(actual) == raw_bytes(expected), path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{path}[{index}]")
    else:
        assert (type(actual), repr(actual)) == (type(expected), repr(expected)), path


def raw_bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


class TinyModel(nn.Module):
    """A language model in miniature, with dropout, a norm and a tied head."""

    def __init__(self, dtype=torch.float32, dropout=0.0, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(16, width)
        self.block = nn.Sequential(
            nn.Linear(width, width), nn.Dropout(dropout), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, 16, bias=False)
        self.head.weight = self.embed.weight
        self.to(dtype)

    def forward(self, tokens, labels=None, reduction="mean"):
        logits = self.head(self.block(self.embed(tokens)))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = (tokens + 1) % 16 if labels is None else labels
        return nn.functional.cross_entropy(logits, labels, reduction=reduction)


def llama(seed=0, **options):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        **{"num_hidden_layers": 2, "vocab_size": 24, **sizes, **options}
    )
    return transformers.LlamaForCausalLM(config)


def train(stepper, steps):
    """Steps on batches from torch's global generator. Returns the reports."""
    reports = []
    for _ in range(steps):
        stepper.backward(stepper.model(torch.randint(16, (12,))))
        reports.append(stepper.step())
    return reports


def python(code, *arguments, env=None):
    """Run `code` in a new process that can import this module, and return what it prints."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def memory_bytes(field):
    """VmRSS is this process's resident memory, and VmHWM its peak since `reset_peak_memory`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


EXPORT_PEAK = """
    import sys, torch
    from stepwell import export_checkpoint
    from support import memory_bytes, reset_peak_memory
    reset_peak_memory()
    before = memory_bytes("VmRSS")
    export_checkpoint(*sys.argv[1:], dtype=torch.bfloat16)
    print(memory_bytes("VmHWM") - before)
"""
