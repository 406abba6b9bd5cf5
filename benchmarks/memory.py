"""AdamW's bytes for each bf16 parameter, counted on the tensors that a step allocates."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import stepwell
from benchmarks.harness import table

PRECISIONS = (32, 32), (16, 32), (8, 24), (4, 16)


def state_bytes(model: nn.Module, state_bits: int, master_bits: int) -> float:
    recipe = {"optimizer": {"state_bits": state_bits, "master_bits": master_bits}}
    optimizer = stepwell.build_optimizer(model, stepwell.load_recipe(recipe))
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    total = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    return total / sum(param.numel() for param in model.parameters())


def main() -> None:
    matrix = nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16)
    config = LlamaConfig(
        vocab_size=26_000,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=12,
        num_attention_heads=8,
        tie_word_embeddings=True,
    )
    llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rows = []
    for state_bits, master_bits in PRECISIONS:
        row = [f"{state_bits}/{master_bits}"]
        for model in (matrix, llama):
            state = state_bytes(model, state_bits, master_bits)
            row += [f"{state:.3f}", f"{state + 4:.2f} / {state + 2:.2f}"]
        rows.append(row)
    whole = "with weight and gradient / released"
    table(["Bits", "Large matrix: state", whole, "52M Llama: state", whole], rows)


if __name__ == "__main__":
    main()
