"""The model's loss, on a batch and on held-out text, and a sample of what it writes."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stepwell import Stepper
from stepwell.cli.train.models import context_length, forward
from stepwell.cli.train.tokens import count_tokens, inputs_and_labels

_TEMPERATURE = 0.7


def mean_loss(stepper: Stepper, batch: Tensor) -> Tensor:
    """Padding is only ever at the end, where causal attention keeps it from mattering."""
    device = next(stepper.model.parameters()).device
    inputs, labels = inputs_and_labels(batch.to(device, torch.int64))
    loss: Tensor = forward(stepper, input_ids=inputs, labels=labels, use_cache=False).loss
    return loss


@torch.no_grad()
def evaluate(stepper: Stepper, sequences: Tensor, batch_size: int) -> float:
    """The mean loss of a token. It leaves the generators alone, so it cannot change the run."""
    stepper.model.eval()
    with torch.random.fork_rng(devices=[]):
        batches = sequences.split(batch_size)
        total = sum(mean_loss(stepper, batch).item() * count_tokens(batch) for batch in batches)
    stepper.model.train()
    return total / count_tokens(sequences)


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
