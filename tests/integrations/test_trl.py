import gc

import pytest
import stores
import torch
import trl
from support import assert_same_bits, llama
from tiny_base import save_base
from trl_runs import SYNCED, Kill, KilledError, logged, make

import stepwell
from stepwell.compat.trainers import TRL_TRAINERS

REUSED = {"num_iterations": 2, **SYNCED}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    gc.freeze()  # the Trainer collects garbage several times a run
    yield save_base(tmp_path_factory.mktemp("base"))
    gc.unfreeze()


def weights(run):
    return dict(run.model.state_dict())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {"more": REUSED}),
        pytest.param("DPO", {"more": SYNCED}, marks=pytest.mark.slow),
        pytest.param("SFT", {}, marks=pytest.mark.slow),
        *(pytest.param(m, {"lora": True}, marks=pytest.mark.slow) for m in ("DPO", "GRPO")),
    ],
)
def test_a_run_matches_stock_trl_and_resumes_exactly(base, tmp_path, method, options):
    stock = make(method, base, tmp_path / "stock", library=trl, **options)
    stock.args.save_strategy = "no"
    stock.train()
    unbroken = make(method, base, tmp_path / "unbroken", **options)
    unbroken.train()
    assert type(unbroken.optimizer.optimizer) is stepwell.AdamW
    torch.testing.assert_close(weights(unbroken), weights(stock), rtol=0, atol=2e-5)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(unbroken, key) == pytest.approx(logged(stock, key), rel=1e-3, abs=1e-6)

    # The resumes are within an epoch, at its end, and in a later one; for GRPO the first and the
    # last are between two uses of one generation.
    for step in (4, 5, 6):
        with pytest.raises(KilledError):
            make(method, base, tmp_path / "run", callbacks=[Kill(step)], **options).train(True)
    resumed = make(method, base, tmp_path / "run", **options)
    resumed.train(resume_from_checkpoint=True)
    assert_same_bits(weights(resumed), weights(unbroken))
    for key in ("loss", "num_tokens"):
        assert logged(resumed, key) == logged(unbroken, key)
    large = [path for path in (tmp_path / "run").rglob("*.*") if path.stat().st_size > 200]
    assert {path.suffix for path in large} <= {".json", ".safetensors", ".md"}


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    more = {"num_iterations": 2, "max_steps": 2, "use_adaptive_entropy": True}
    unbroken = make("GRPO", base, "local", more=more)
    unbroken.train()
    with stores.moto() as port:
        url, options = stores.new_url(), {"storage_options": stores.s3_options(port)}
        with pytest.raises(KilledError):
            make("GRPO", base, url, more=more, callbacks=[Kill(2)], **options).train()
        resumed = make("GRPO", base, url, more=more, **options)
        resumed.train(resume_from_checkpoint=True)
        resumed.save_model(f"{url}/final")
        assert [each.step for each in stepwell.inspect_checkpoints(url, **options)] == [1, 2]
        final = llama()
        stepwell.Checkpoints(url, {"model": final}, **options).resume(
            f"{url}/final", weights_only=True
        )
    assert_same_bits(dict(final.state_dict()), weights(unbroken))
    assert resumed.entropy_coef == unbroken.entropy_coef
    assert [path.name for path in tmp_path.iterdir()] == ["local"]


def test_a_stock_checkpoint_without_its_reference_goes_on_only_if_told(base, tmp_path):
    more = {"max_steps": 2, **SYNCED}
    make("DPO", base, tmp_path, library=trl, more=more).train()
    run = make("DPO", base, tmp_path, more=more | {"max_steps": 3})
    with pytest.raises(stepwell.CheckpointError, match=r"restart=\['reference'\]"):
        run.train(resume_from_checkpoint=True)
    run.train(resume_from_checkpoint=True, restart=["reference"])
    assert len(logged(run, "loss")) == 3


def test_grpo_generates_afresh_for_other_batch_sizes(base, tmp_path):
    make("GRPO", base, tmp_path, more={"num_iterations": 2, "max_steps": 1}).train()
    more = {"num_iterations": 2, "max_steps": 2, "per_device_train_batch_size": 4}
    with (
        pytest.warns(stepwell.StepwellWarning, match="generated afresh"),
        pytest.warns(stepwell.StepwellWarning, match="lies within an update"),
    ):
        assert make("GRPO", base, tmp_path, more=more).train(True).global_step == 2


def test_a_private_attribute_that_has_gone_is_an_error(base, tmp_path, monkeypatch):
    monkeypatch.setitem(TRL_TRAINERS, "GRPOTrainer", ("_gone",))
    with pytest.raises(stepwell.TrainingError, match=r"trl .* no GRPOTrainer._gone.*pip install"):
        make("GRPO", base, tmp_path).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("RLOO", {"num_iterations": 3, **SYNCED}),
        ("KTO", SYNCED),
        *((method, {}) for method in ("Reward", "Distillation", "CPO", "ORPO", "GKD")),
        ("GMPO", {"num_iterations": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_trls_other_trainers_resume_exactly_under_the_plain_mixin(base, tmp_path, method, more):
    (whole := make(method, base, tmp_path, more=more)).train()
    for step in (2, 5):
        resumed = make(method, base, tmp_path / "b", more=more | {"save_strategy": "no"})
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert_same_bits(weights(resumed), weights(whole))


def test_state_that_is_not_saved_is_refused_at_a_resume(base, tmp_path):
    make("SFT", base, tmp_path, more={"max_steps": 1}).train()
    run = make("SFT", base, tmp_path, more={"max_steps": 2}, callbacks=[trl.BEMACallback()])
    with pytest.raises(stepwell.CheckpointError, match=r"restart=\['BEMACallback'\]"):
        run.train(True)
