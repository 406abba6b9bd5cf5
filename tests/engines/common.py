"""The model, the data and the loop that every engine runs."""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import stepwell

RECIPE = {
    "optimizer": {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-5},
    "schedule": {"name": "cosine", "total_steps": 10, "warmup_steps": 2},
    "clip": {"norm": 0.5},
}


class Net(nn.Module):
    """With sizes that no number of ranks divides, and one row that leaves a rank nothing."""

    def __init__(self, dtype=torch.float32, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 70)
        self.block = nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 70))
        self.drop, self.gate = nn.Dropout(dropout), nn.Linear(70, 1)
        self.head = nn.Linear(70, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.tensor(0.1))
        self.to(dtype)

    def forward(self, batch):
        """The mean loss over what counts, which is NaN, with NaN gradients, if nothing does."""
        tokens, counts = batch
        hidden = self.drop(self.block(self.embed(tokens)))
        logits = self.head(hidden * self.gate(hidden).sigmoid() * self.gain).float()
        losses = nn.functional.cross_entropy(logits, (tokens + 1) % 7, reduction="none")
        return (losses * counts).sum() / counts.sum()


def window(step, rank, length=3):
    """Micro-batches of 1, 7, 50 and 0 counted tokens, in turn."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    counts = [(1, 7, 50, 0)[(step + rank + index) % 4] for index in range(length)]
    return [(torch.randint(7, (50,), generator=generator), torch.arange(50) < n) for n in counts]


def counted(batch):
    return batch[1].sum()


def step(stepper, batches):
    for batch in stepper.accumulate(batches, weight=counted):
        stepper.backward(stepper.model(batch))
    return stepper.step()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def check_against_one_process(stepper, weights, windows=window, data_rank=None, data_ranks=None):
    """Ten updates, beside torch's AdamW on the joined batch."""
    data_rank = dist.get_rank() if data_rank is None else data_rank
    model, recipe, tokens = Net(), stepwell.load_recipe(RECIPE), 0
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, eps=1e-5)
    for k in range(10):
        report = step(stepper, windows(k, data_rank))
        batches = [
            b for rank in range(data_ranks or dist.get_world_size()) for b in windows(k, rank)
        ]
        loss = model([torch.cat(parts) for parts in zip(*batches, strict=True)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = recipe.lr_at(k)
        optimizer.step()
        optimizer.zero_grad()
        tokens += sum(map(counted, batches))
        torch.testing.assert_close(
            [report.grad_norm, report.loss], [norm.item(), loss.item()], rtol=2e-4, atol=0
        )
        assert (report.lr, report.tokens_seen, report.skipped) == (recipe.lr_at(k), tokens, False)
    assert stepper.done
    torch.testing.assert_close(weights(), dict(model.named_parameters()), rtol=0, atol=3e-5)


LONG_RECIPE = {"optimizer": {"name": "sgd", "lr": 1.0, "backend": "reference"}}


def long_window_model(dtype=torch.bfloat16):
    """Its weight starts at 0, and its gradient is its input."""
    model = nn.Sequential()
    model.block = nn.Sequential(nn.Linear(64, 2, bias=False))
    nn.init.zeros_(model.block[0].weight)
    return model.to(dtype)


def check_long_window(stepper, master=None, length=512):
    """One SGD update moves the weight by the mean of all micro-batches, to within 0.01%.

    The length is a power of two, so that no micro-batch's own gradient is rounded.
    """
    generator = torch.Generator().manual_seed(0)
    data = (torch.randn(dist.get_world_size(), length, 64, generator=generator) / 2 + 1).bfloat16()
    optimizer = stepper.optimizer
    master = master or (lambda: optimizer.master(optimizer.param_groups[0]["params"][0]))
    before = master()
    for batch in stepper.accumulate(data[dist.get_rank()], weight=lambda batch: 1):
        stepper.backward(stepper.model(batch).sum())
    stepper.step()
    moved = whole(before - master()).reshape(-1, 64)
    exact = data.double().mean((0, 1)).expand_as(moved)
    torch.testing.assert_close(moved.double(), exact, rtol=1e-4, atol=0)


def die_in_a_save(rank):
    """That rank is killed as it flushes its next file."""
    if dist.get_rank() == rank:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
