import pytest
import torch
import transformers
from support import assert_same_bits

from stepwell import Checkpoints

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SMALL, "intermediate_size": 24, "num_key_value_heads": 2}


def tied_by_hand():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "tied by hand": tied_by_hand,
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, d_model=16, d_ff=8, num_layers=1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_opens_a_checkpoint(tmp_path, name):
    model = MODELS[name]().bfloat16()
    folder = Checkpoints(tmp_path, {"model": torch.compile(model, backend="eager")}).save(1)
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert opened.config.architectures == [type(model).__name__]
    assert_same_bits(dict(opened.state_dict()), dict(model.state_dict()))
