"""`shard_state` in the Trainer and in Lightning, under DDP. Every rank runs this file."""

import gc
from pathlib import Path

import lightning_runs
import trainer_runs
from ranks import run_scenarios
from support import assert_same_bits

from stepwell.distributed.shards import is_dtensor
from stepwell.integrations.transformers import Trainer


def is_divided(optimizer):
    return all(is_dtensor(state["exp_avg"]) for state in optimizer.state.values())


def the_trainer_keeps_the_bits_and_resumes_either_way():
    def trained(out, *, sharded, start=None):
        options = {"lr": 1e-2, "ema_decay": 0.9, "shard_state": sharded, "backend": "reference"}
        arguments = {"ddp_backend": "gloo", "max_steps": 4, "eval_strategy": "steps"}
        arguments |= {"eval_steps": 4, "ddp_find_unused_parameters": False}
        recipe = {"optimizer": options, "clip": {"norm": 0.3}}
        run = trainer_runs.trained(Trainer, out, arguments=arguments, recipe=recipe, start=start)
        assert is_divided(run.optimizer) == sharded
        return trainer_runs.weights(run), trainer_runs.logged(run, "eval_ema_loss")

    expected = trained("whole", sharded=False)
    assert_same_bits(trained("divided", sharded=True), expected)
    assert Path("divided/checkpoint-3/shards/state/optimizer.rank1.safetensors").exists()
    assert_same_bits(trained("from-whole", sharded=True, start="whole/checkpoint-3"), expected)
    assert_same_bits(trained("to-whole", sharded=False, start="divided/checkpoint-3"), expected)


def lightning_keeps_the_bits_and_resumes_from_each_kind_of_save():
    def fitted(out, *, sharded=True, **options):
        net = {"shard_state": sharded, "backend": "reference"}
        ranks = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
        trainer = lightning_runs.fit(out, net=net, **ranks, **options)
        assert is_divided(trainer.optimizers[0]) == sharded
        return dict(trainer.lightning_module.named_parameters())

    expected = fitted("unsharded", sharded=False)
    saving = {"checkpoints": {"every": 2, "keep": 2}}
    assert_same_bits(fitted("sharded", ours=saving, saving={"save_top_k": -1}), expected)
    own = Path("sharded/stepwell_run/checkpoint-2")
    assert (own / "shards/state/optimizer.rank1.safetensors").exists()
    for index, start in enumerate([own, "sharded/epoch=0-step=2.ckpt"]):
        assert_same_bits(fitted(f"resumed-{index}", start=start), expected)


gc.freeze()  # the Trainer collects garbage several times a run
run_scenarios(
    {
        each.__name__: each
        for each in (
            the_trainer_keeps_the_bits_and_resumes_either_way,
            lightning_keeps_the_bits_and_resumes_from_each_kind_of_save,
        )
    }
)
