"""The model and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from stepwell import Stepper, StepwellError
from stepwell.cli.console import say
from stepwell.cli.extras import loading, require
from stepwell.cli.train.settings import Settings

_BYTE_LEVEL_VOCABULARY = range(256, 513)
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


def load(
    settings: Settings, device: torch.device
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    transformers.logging.disable_progress_bar()
    if settings.model is None:
        tokenizer = _tokenizer(settings.tokenizer or "bytes")
        model = _small_llama(tokenizer, settings)
    else:
        with loading("--model", settings.model) as name:
            dtype = settings.dtype.torch or "auto"
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        tokenizer = _tokenizer(settings.tokenizer or _own_tokenizer(name, model))
    if settings.chat_template is not None:
        tokenizer.chat_template = settings.chat_template
    torch.nn.Module.to(model, device)
    return model, tokenizer


def check_fit(model: PreTrainedModel, settings: Settings, length: int, highest_token: int) -> None:
    """A new model is given as many positions as the sequences need."""
    if highest_token >= (size := vocabulary_size(model)):
        raise StepwellError(
            f"the tokenizer gives token {highest_token}, but the model has only {size}; "
            "name the model's own with --tokenizer"
        )
    if length <= (limit := context_length(model) or length):
        return
    if settings.model is None:
        model.config.max_position_embeddings = length
    elif settings.seq_len is not None:
        raise StepwellError(
            f"--seq-len {length} is more than the model's {limit} positions; lower it"
        )
    else:
        raise StepwellError(
            f"the longest conversation has {length} tokens, but the model has only {limit} "
            f"positions; take out the long ones, or cut them short with --seq-len {limit}"
        )


def context_length(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config()
    key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    limit: int | None = config.to_dict().get(key)
    return limit if limit and limit > 0 else None


def vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def forward(stepper: Stepper, **inputs: Any) -> Any:
    """Call the model. On a CPU the products run in fp32, and weights and gradients stay 16-bit.

    Most CPUs have no 16-bit matrix instructions, and are many times slower without them. An engine
    that shards the weights does its own casting.
    """
    narrow = {
        n: p for n, p in stepper.model.named_parameters() if p.is_cpu and p.element_size() == 2
    }
    if not narrow or stepper.engine not in ("local", "ddp"):
        return stepper.model(**inputs)
    widened = {name: param.float() for name, param in narrow.items()}
    return torch.func.functional_call(stepper.model, widened, kwargs=inputs)


def with_lora(model: PreTrainedModel, rank: int) -> Any:
    require("peft", "--lora")
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config)


def _small_llama(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> PreTrainedModel:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    dtype = settings.dtype.torch or torch.bfloat16
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model


def _own_tokenizer(name: str, model: PreTrainedModel) -> str:
    folder = Path(name)
    if not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return name
    if vocabulary_size(model) not in _BYTE_LEVEL_VOCABULARY:
        raise StepwellError(f"{name} has no tokenizer; name one with --tokenizer, or give 'bytes'")
    say(f"note: {name} has no tokenizer and a byte-sized vocabulary, so the text is read as bytes")
    return "bytes"


def _tokenizer(name: str) -> PreTrainedTokenizerBase:
    if name != "bytes":
        with loading("--tokenizer", name) as found:
            loaded: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                found, trust_remote_code=False
            )
        return loaded
    # A token for each byte of UTF-8. NUL, which text does not hold, ends a document.
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<0x00>", split_special_tokens=True
    )
