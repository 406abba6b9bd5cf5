"""A tiny torchtitan job, for `--module integrations.titan_job --config job`."""

from dataclasses import dataclass

import numpy as np
from integrations import titan_on_cpu  # noqa: F401
from torchtitan.components import data, optim
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.dataset import SampleProcessor, TextSequence
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import flavors
from torchtitan.trainer import Trainer

STEPS = 8


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, tokenizer_path):
        super().__init__()


class Bytes(SampleProcessor):
    @dataclass(kw_only=True, slots=True)
    class Config(SampleProcessor.Config):
        pass

    def __init__(self, config, *, context):
        pass

    def __call__(self, sample, rng):
        ids = np.array(list(sample["text"].encode()))
        return TextSequence(input_ids=ids[:-1], labels=ids[1:])


def llama(parallelism):
    """torchtitan's debug model, narrowed."""
    model = flavors.build_model_config("debugmodel", seq_len=16, parallelism=parallelism)
    rope = flavors.ComplexRoPE.Config(dim=16, max_context_length=16)
    sizes = {"n_layers": 2, "dim": 64, "n_heads": 4, "hidden_dim": 128}
    model.layers = flavors._build_llama3_layers(
        **sizes, rope=rope, attn_backend="varlen", enable_sp=parallelism.enable_sequence_parallel
    )
    model.dim = model.tok_embeddings.embedding_dim = 64
    model.norm.normalized_shape = model.lm_head.in_features = 64
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 128
    model.local_compile_regions = []
    return model


def job():
    source = IndexedJsonlSource.Config(patterns=("text.jsonl",))
    texts = data.SingleDatasetConfig(source=source, processor=Bytes.Config())
    packed = data.WeightedDataset(dataset=data.ConcatThenSplitPackingConfig(dataset=texts))
    optimizers = [
        optim.AdamW.Config(pattern="norm", lr=4e-3, weight_decay=0.0),
        optim.AdamW.Config(pattern=".*", lr=2e-3, eps=1e-6),
    ]
    parallelism = ParallelismConfig()
    config = Trainer.Config(
        model=llama(parallelism),
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=128),
        tokenizer=NoTokenizer.Config(),
        hf_assets_path=".",
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=optimizers),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
            ema=optim.EMA.Config(decays=[0.9]),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=32,
            max_context_length=16,
            steps=STEPS,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        dataloader=data.GrainDataLoader.Config(
            max_num_documents=32, dataset=data.DatasetMixConfig(datasets=(packed, packed))
        ),
        checkpointer=CheckpointManager.Config(interval=2),
        activation_remat=None,
    )
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    return config
