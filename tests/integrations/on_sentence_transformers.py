"""sentence-transformers' trainer under the mixin, with a loss that has weights of its own."""

import sys
from pathlib import Path

import datasets
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer import losses
from support import assert_same_bits
from tiny_base import save_base
from trl_runs import TEXTS

import stepwell
from stepwell.integrations.transformers import TrainerMixin

FOLDER = Path(sys.argv[1])
BASE = save_base(FOLDER / "base")
DATA = datasets.Dataset.from_dict({"a": TEXTS[:16], "b": TEXTS[16:32], "label": [0, 1] * 8})


class Ours(TrainerMixin, st.SentenceTransformerTrainer):
    pass


def run(kind, name, start=None, **more):
    transformers.set_seed(0)
    model = st.SentenceTransformer(BASE, device="cpu")
    loss = losses.SoftmaxLoss(model, model.get_embedding_dimension(), 2)
    settings = {"max_steps": 7, "save_steps": 1, "learning_rate": 1e-2, "weight_decay": 0.1}
    settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": []}
    settings |= {"learning_rate_mapping": {"classifier": 0.03}, "disable_tqdm": True}
    arguments = st.SentenceTransformerTrainingArguments(str(FOLDER / name), **settings, **more)
    trainer = kind(model=model, args=arguments, train_dataset=DATA, loss=loss)
    trainer.train(start and str(FOLDER / start))
    assert (type(trainer.optimizer.optimizer) is stepwell.AdamW) == (kind is Ours)
    return dict(loss.state_dict())


for sampler in ("batch_sampler", "no_duplicates"):
    whole = run(Ours, sampler, batch_sampler=sampler)
    stock = run(st.SentenceTransformerTrainer, f"stock-{sampler}", batch_sampler=sampler)
    torch.testing.assert_close(whole, stock, rtol=0, atol=1e-4)
    for step in (2, 4, 5):
        start = f"{sampler}/checkpoint-{step}"
        assert_same_bits(run(Ours, f"{sampler}{step}", start, batch_sampler=sampler), whole)
    opened = st.SentenceTransformer(str(FOLDER / sampler / "checkpoint-7"), device="cpu")
    assert all(value.equal(whole[f"model.{key}"]) for key, value in opened.state_dict().items())
