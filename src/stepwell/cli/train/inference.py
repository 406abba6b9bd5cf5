"""The model's loss, on a batch and on held-out text, and a sample of what it writes."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stepwell import DataLoader, Stepper
from stepwell.cli.train.models import context_length, forward
from stepwell.cli.train.tokens import Batch, Sequences, collate, count_targets

_TEMPERATURE = 0.7


def mean_loss(stepper: Stepper, batch: Batch) -> Tensor:
    device = next(stepper.model.parameters()).device
    inputs = {name: tensor.to(device) for name, tensor in batch.items()}
    loss: Tensor = forward(stepper, **inputs, use_cache=False).loss
    return loss


@torch.no_grad()
def evaluate(stepper: Stepper, sequences: Sequences, batch_size: int) -> float:
    """The mean loss of a token. It leaves the generators alone, so it cannot change the run."""
    stepper.model.eval()
    sums = torch.zeros(2, dtype=torch.float64)
    with torch.random.fork_rng(devices=[]):
        for batch in DataLoader(sequences, batch_size, collate_fn=collate):
            # An empty share runs too, as the ranks meet in the forward pass.
            loss = mean_loss(stepper, batch).item()
            if count := count_targets(batch):
                sums += sums.new_tensor([loss * count, count])
    stepper.model.train()
    sums = stepper.topology.add_up(sums)
    return float(sums[0] / sums[1])


@torch.no_grad()
def sample(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, opening: str, count: int
) -> str:
    """`opening` and up to `count` more tokens."""
    model.eval()
    if model.device.type == "cpu":
        model.float()  # training is over, and widening for each token would be slow
    prompt = tokenizer.encode(opening, add_special_tokens=False) or [tokenizer.eos_token_id or 0]
    if (limit := context_length(model)) is not None:
        prompt = prompt[-(limit - 1) :]
        count = min(count, limit - len(prompt))
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(  # type: ignore[operator]
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=True,
        temperature=_TEMPERATURE,
        pad_token_id=tokenizer.eos_token_id,
    )
    return str(tokenizer.decode(output[0], skip_special_tokens=True))
