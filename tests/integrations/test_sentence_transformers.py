"""sentence-transformers' trainer under the mixin. `make test-versions` installs it."""

import datasets
import pytest
import torch
import transformers
from support import assert_same_bits
from tiny_base import save_base
from trl_runs import TEXTS

import stepwell
from stepwell.integrations.transformers import TrainerMixin

st = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.slow


class Ours(TrainerMixin, st.SentenceTransformerTrainer):
    pass


@pytest.mark.parametrize("sampler", ["batch_sampler", "no_duplicates"])
def test_a_loss_with_weights_trains_as_in_the_stock_trainer_and_resumes(tmp_path, sampler):
    base = save_base(tmp_path / "base")
    data = datasets.Dataset.from_dict({"a": TEXTS[:16], "b": TEXTS[16:32], "label": [0, 1] * 8})

    def run(kind, name, start=None):
        transformers.set_seed(0)
        model = st.SentenceTransformer(base, device="cpu")
        loss = st.sentence_transformer.losses.SoftmaxLoss(model, model.get_embedding_dimension(), 2)
        settings = {"max_steps": 7, "save_steps": 1, "learning_rate": 1e-2, "weight_decay": 0.1}
        settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": []}
        settings |= {"learning_rate_mapping": {"classifier": 0.03}, "batch_sampler": sampler}
        arguments = st.SentenceTransformerTrainingArguments(str(tmp_path / name), **settings)
        trainer = kind(model=model, args=arguments, train_dataset=data, loss=loss)
        trainer.train(start)
        assert (type(trainer.optimizer.optimizer) is stepwell.AdamW) == (kind is Ours)
        return dict(loss.state_dict())

    whole = run(Ours, "whole")
    stock = run(st.SentenceTransformerTrainer, "stock")
    torch.testing.assert_close(whole, stock, rtol=0, atol=1e-4)
    for step in (2, 4, 5):
        assert_same_bits(run(Ours, str(step), tmp_path / f"whole/checkpoint-{step}"), whole)
    opened = st.SentenceTransformer(str(tmp_path / "whole/checkpoint-7"), device="cpu")
    assert all(value.equal(whole[f"model.{key}"]) for key, value in opened.state_dict().items())
    with pytest.raises(stepwell.CheckpointError, match="cannot resume"):
        run(Ours, "taken", tmp_path / "stock/checkpoint-2")
