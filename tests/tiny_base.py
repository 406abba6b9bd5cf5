"""A tiny language model with its tokenizer, in a folder, as other trainers load one."""

import tokenizers
import transformers
from support import llama

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuv"]


def save_base(folder, **options):
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "a")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    llama(attention_dropout=0.1, **ids, **options).save_pretrained(folder)
    return str(folder)
