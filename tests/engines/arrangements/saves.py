"""Ten updates and exact resumes in every arrangement, and saves of ranks that differ."""

import json
import os
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import RECIPE, Net, step, window
from jobs import GRID, ON_FOUR, ON_TWO, Job, Mixture, in_one_process, loss_of, rows_of
from ranks import on_all_ranks, scenario
from safetensors.torch import load_file
from support import assert_same_bits
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrappers import MESH, RANK, SIZE, WRAP, fsdp2, weights_of

import stepwell
from stepwell import CheckpointError, Checkpoints, Stepper, StepwellWarning, Topology, TrainingError

ALONE = Topology([dist.new_group([rank]) for rank in range(SIZE)][RANK])
NO_CPU = dist.new_group(backend="cuda:gloo")
"""It rejects CPU tensors, as NCCL does."""


def with_bits(state, master):
    return {**RECIPE, "optimizer": {"lr": 1e-2, "state_bits": state, "master_bits": master}}


@scenario(*ON_TWO)
def ten_updates_match_one_process_and_resume_exactly(kind):
    job, figures = Job(kind), []
    with job.checkpoints(f"ten-{kind}", consolidate=True) as checkpoints:
        while not job.stepper.done:
            report = job.step()
            figures.append([report.grad_norm, report.loss])
            if report.step == 7:
                checkpoints.save(7)
    expected, weights = in_one_process(job.data_ranks)
    assert_close(figures, expected, rtol=2e-4, atol=0)
    assert report.tokens_seen == 80 * job.data_ranks
    own = weights_of(job.model)
    if kind == "declared_experts":
        weights = weights | {"experts.weight": weights["experts.weight"][RANK % 2, None]}
    assert_close(own, {name: weights[name] for name in own}, rtol=0, atol=5e-5)
    resumed = Job(kind, seed=1)
    with resumed.checkpoints(f"ten-{kind}") as checkpoints:
        assert checkpoints.resume() == 7
    assert_same_bits(resumed.to(10).state(), job.state())


@scenario(*ON_FOUR, ranks=4)
def ten_updates_on_a_grid(kind):
    ten_updates_match_one_process_and_resume_exactly(kind)


class Alone:
    """The same model and recipe, with each rank as a run of its own."""

    def __init__(self, recipe=RECIPE, dtype=torch.float32):
        self.model = Mixture(seed=2).to(dtype)
        self.stepper = Stepper(self.model, recipe, topology=ALONE)

    def resume(self, path, **options):
        state = {"model": self.model, "stepper": self.stepper}
        return Checkpoints(f"unused{RANK}", state).resume(path, **options)


def moments_in(folder, recipe, dtype):
    """Each parameter's master and moments, decoded to fp32 in one process."""
    alone = Alone({**recipe, "optimizer": {**recipe["optimizer"], "state_bits": 32}}, dtype)
    with pytest.warns(StepwellWarning):
        alone.resume(folder)
    optimizer = alone.stepper.optimizer
    return {
        name: {"master": optimizer.master(param), **optimizer.state[param]}
        for name, param in alone.model.named_parameters()
    }


@scenario(("fsdp1", 32, 32), ("flat", 16, 24), ("fsdp1", 8, 24), ("flat", 4, 16))
def fsdp1_checkpoints_go_to_and_from_other_engines(kind, state_bits, master_bits):
    recipe, root = with_bits(state_bits, master_bits), f"moved-{kind}-{state_bits}"
    options = {"recipe": recipe, "dtype": torch.bfloat16}
    first = Job(kind, **options).to(3)
    saved, folder = weights_of(first.model), first.checkpoints(root, consolidate=True).save(3)
    assert_same_bits(load_file(folder / "model.safetensors"), saved)
    exact = Job(kind, seed=1, **options)
    exact.model(rows_of(0, 0).bfloat16())  # the root keeps a whole copy of the old weights
    exact.checkpoints(root).resume()
    assert_same_bits(exact.to(5).state(), first.to(5).state())

    expected, chain = moments_in(folder, recipe, torch.bfloat16), folder
    twin = moments_in(Job("fsdp2", **options).to(3).checkpoints(f"{root}-twin").save(3), **options)
    for name, state in twin.items():  # the two engines draw other rounding noise
        for key in ("master", "exp_avg", "exp_avg_sq"):
            pair = state[key].flatten(), expected[name][key].flatten()
            assert torch.cosine_similarity(*pair, dim=0, eps=0) > 0.8, (name, key)
    for engine in ("fsdp2", "flat" if kind == "fsdp1" else "fsdp1"):
        moved = Job(engine, seed=1, **options)
        with moved.checkpoints(f"{root}-{engine}") as checkpoints:
            assert checkpoints.resume(chain) == 3
            chain = checkpoints.save(3)
        assert_same_bits(weights_of(moved.model), saved)
        assert not moved.step().skipped
    for name, state in moments_in(chain, **options).items():
        for key in ("master", "step", "exp_avg", "exp_avg_sq"):
            error = (state[key] - expected[name][key]).norm() / expected[name][key].norm()
            is_recoded = state_bits < 32 and key.startswith("exp")
            assert error <= ({16: 0.004, 8: 0.1, 4: 0.6}[state_bits] if is_recoded else 0), key


@scenario(("flat", "ours", 32), ("flat", "ours", 8), ("flat", "torch", 32), ("fsdp1", "torch", 32))
def a_bare_optimizer_under_fsdp1_is_saved_by_the_models_names(engine, whose, bits):
    def start(wrap, seed):
        model = wrap(Net(seed=seed))
        if whose == "torch":
            return model, torch.optim.AdamW(model.parameters())
        return model, stepwell.AdamW(model.parameters(), state_bits=bits)

    def train(model, optimizer, steps):
        for k in steps:
            model((window(k, RANK)[0][0], torch.ones(50))).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    def checkpoints(model, optimizer):
        return Checkpoints(
            f"bare-{engine}-{whose}-{bits}", {"model": model, "optimizer": optimizer}
        )

    train(*(first := start(WRAP[engine], 0)), range(2))
    checkpoints(*first).save(2)
    expected = train(*first, range(2, 4))
    for wrap, tolerance in ((WRAP[engine], 0), (fsdp2, 1e-6 if bits == 32 else 1e-3)):
        checkpoints(*(resumed := start(wrap, 1))).resume()
        assert_close(train(*resumed, range(2, 4)), expected, rtol=0, atol=tolerance)


@scenario(("flat", False), ("fsdp1", False), ("fsdp1", True))
def a_llama_under_fsdp1_resumes_and_opens_with_its_own_library(engine, lora):
    import peft
    import transformers
    from support import llama

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(), config) if lora else llama()

    def start():
        model = FullyShardedDataParallel(
            inner := build(),
            auto_wrap_policy=ModuleWrapPolicy(
                {transformers.models.llama.modeling_llama.LlamaDecoderLayer}
            ),
            device_id=torch.device("cpu"),
            use_orig_params=engine == "fsdp1",
        )
        state = {"model": inner if lora else model, "stepper": Stepper(model, RECIPE)}
        return state["stepper"], Checkpoints(f"llama-{engine}-{lora}", state, consolidate=True)

    def train(stepper):
        stepper.backward(stepper.model(input_ids=tokens + RANK, labels=tokens + RANK).loss)
        return stepper.step().loss

    tokens = torch.arange(8)[None]
    first, checkpoints = start()
    train(first), train(first)
    folder = checkpoints.save(2)
    kind = transformers.AutoModelForCausalLM
    opened = (
        peft.PeftModel.from_pretrained(llama(), folder) if lora else kind.from_pretrained(folder)
    )
    with torch.no_grad():
        assert_close(opened(input_ids=tokens).logits, first.model(input_ids=tokens).logits)
    second, checkpoints = start()
    checkpoints.resume()
    assert [train(second), train(second)] == [train(first), train(first)]
    if not lora:
        opened.save_pretrained(f"published{RANK}")
        dist.barrier()
        checkpoints.resume("published0", weights_only=True)
        assert_same_bits(
            weights_of(second.model), {n: p.data for n, p in opened.named_parameters()}
        )


@scenario("ddp", "fsdp2", "fsdp1", "flat")
def a_run_that_unfreezes_midway_resumes_exactly(engine):
    def job(root, until):
        (model := Net()).block.requires_grad_(False)
        stepper = Stepper(WRAP[engine](model), RECIPE)
        with Checkpoints(f"{root}-{engine}", {"model": model, "stepper": stepper}) as checkpoints:
            for k in range(checkpoints.resume(), until):
                if k == 1:
                    model.block.requires_grad_(True)
                step(stepper, window(k, RANK, 2))
            checkpoints.save(until)
        return weights_of(stepper.model)

    job("thawed", 3)
    assert_same_bits(job("thawed", 5), job("thawed-whole", 5))


@scenario()
def a_bare_recipe_cannot_split_a_flat_parameter():
    model = WRAP["flat"](Net())
    with pytest.raises(stepwell.RecipeError, match=r"flattened .* into one parameter"):
        stepwell.build_optimizer(model, stepwell.load_recipe(RECIPE))
    optimizer = stepwell.build_optimizer(model, stepwell.load_recipe({"no_decay": "nothing"}))
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    with pytest.raises(TrainingError, match="needs each parameter's shape"):
        Stepper(model, {"optimizer": {"name": "muon"}})


@scenario()
def a_pipelines_weights_are_one_model():
    job = Job("pipeline").to(1)
    folder = job.checkpoints("stages", consolidate=True).save(1)
    expected = {n: t for part in on_all_ranks(weights_of(job.model)) for n, t in part.items()}
    assert_same_bits(load_file(folder / "model.safetensors"), expected)
    (alone := Alone()).resume(folder, weights_only=True)
    assert_same_bits(dict(alone.model.state_dict()), expected)
    with pytest.raises(TrainingError, match="schedule runs the backward pass"):
        job.stepper.backward(torch.ones((), requires_grad=True))
    with pytest.raises(TrainingError, match="one batch"):
        list(job.stepper.accumulate([1, 2]))


@scenario()
def per_rank_experts_are_never_passed_off_as_one_model():
    folder = Job("declared_experts").checkpoints("experts").save(0)
    with pytest.raises(CheckpointError, match=r"had its own experts\.weight"):
        Alone().resume(folder, weights_only=True)
    with pytest.raises(CheckpointError, match=r"had its own experts\.weight"):
        stepwell.export_checkpoint(folder, f"exported{RANK}")


@scenario("plain", "fsdp2", "background")
def ranks_that_should_agree_and_do_not_are_named_and_kept(kind):
    def build(seed):
        model = nn.Sequential(Net(), nn.Linear(4, 4))
        torch.manual_seed(seed)
        nn.init.normal_(model[1].weight)
        ignored = set(model[1].parameters())
        return fully_shard(model, mesh=MESH, ignored_params=ignored) if kind == "fsdp2" else model

    model, other = build(RANK), build(5)
    with (
        pytest.warns(StepwellWarning, match=r"differ in 1\.weight \(rank 0 against rank 1\)\."),
        Checkpoints(f"apart-{kind}", {"model": model}, background=kind == "background") as saves,
    ):
        folder = saves.save(1)
    assert stepwell.verify_checkpoints(folder) == {folder: []}
    Checkpoints(f"apart-{kind}", {"model": other}).resume()
    assert_same_bits(weights_of(other), weights_of(model))
    if kind == "plain":
        assert load_file(folder / "shards/model.rank1.safetensors").keys() == {"1.weight"}
        with pytest.warns(StepwellWarning, match="only the lowest rank's values"):
            Checkpoints("unused", {"model": other}, topology=ALONE).resume(
                folder, weights_only=True
            )
        assert_same_bits(weights_of(other), weights_of(build(0)))


@scenario(ranks=4)
def one_bad_replica_of_a_shard_is_named_and_kept():
    model, other = (fsdp2(Net(seed=seed), GRID) for seed in (0, 1))
    if RANK == 3:
        model.block[0].weight.to_local().detach()[0, 0] += 1
    with pytest.warns(StepwellWarning, match=r"block\.0\.weight \(rank 1 against rank 3\)"):
        Checkpoints("bad-replica", {"model": model}).save(1)
    Checkpoints("bad-replica", {"model": other}).resume()
    assert_same_bits(*([p.to_local() for p in each.parameters()] for each in (other, model)))


@scenario()
def batch_norm_and_epochs_are_each_ranks_own_without_a_warning():
    def start(seed):
        torch.manual_seed(seed)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)))
        stepper = Stepper(model, RECIPE, batches_per_epoch=4)
        return stepper, Checkpoints("batch-norm", {"model": model, "stepper": stepper})

    stepper, checkpoints = start(0)
    for rows in stepper.accumulate([rows_of(0, RANK)] * (1 + RANK)):
        stepper.backward(loss_of(stepper.model(rows), rows[:, :3]))
    stepper.step()
    checkpoints.save(1)
    resumed, checkpoints = start(1)
    checkpoints.resume()
    assert_same_bits(resumed.model.state_dict(), stepper.model.state_dict())
    assert on_all_ranks(resumed.epoch) == [0.25, 0.5]


@scenario()
def equal_replicas_are_written_once():
    folder = Checkpoints("equal", {"model": WRAP["ddp"](Net())}).save(0)
    files = json.loads((folder / "manifest.json").read_text())["files"]
    assert [name for name in files if "/" in name and "generators" not in name] == [
        "state/model.json"
    ]


@scenario()
def several_modules_resume_under_other_wrappers():
    def start(engines, seed):
        modules = {key: WRAP[e](Net(seed=seed + i)) for i, (key, e) in enumerate(engines.items())}
        stepper = Stepper(modules, RECIPE)
        return stepper, Checkpoints("several", {"model": stepper.model, "stepper": stepper})

    def train(stepper):
        for batch in stepper.accumulate(window(0, RANK, 2)):
            stepper.backward(stepper.model["a"](batch) + stepper.model["b"](batch))
        return stepper.step().grad_norm

    first, checkpoints = start({"a": "ddp", "b": "flat"}, 0)
    train(first)
    checkpoints.save(1)
    second, checkpoints = start({"a": "fsdp2", "b": "ddp"}, 5)
    checkpoints.resume()
    assert [train(second), train(second)] == pytest.approx([train(first), train(first)], rel=1e-4)


@scenario()
def separate_runs_save_to_their_own_folders_at_their_own_pace():
    with pytest.raises(CheckpointError, match="give all the same folder"):
        Checkpoints(f"own{RANK}", {"model": Net()}).save(0)
    model = DistributedDataParallel(Net(seed=RANK), process_group=GRID.get_group("data"))
    with Checkpoints(f"own{RANK}", {"model": model}) as checkpoints:
        for count in range(1 + RANK):
            folder = checkpoints.save(count)
    assert_same_bits(
        load_file(folder / "model.safetensors")["gate.bias"], model.module.gate.bias.data
    )


@scenario()
def closing_gives_back_sockets_and_threads():
    counts, topology = [], Topology(dist.new_group(timeout=timedelta(seconds=33)))
    for count in range(4):
        with Stepper(model := Net(), RECIPE, topology=topology) as stepper:
            state = {"model": model, "stepper": stepper}
            with Checkpoints("leak", state, background=True, keep=1) as checkpoints:
                checkpoints.resume()
                checkpoints.save(count)
        counts.append((len(os.listdir("/proc/self/fd")), stepper, checkpoints))  # noqa: PTH208
    assert counts[-1][0] <= counts[0][0]


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def state_dict(self):
        time.sleep(self.seconds)
        return {}

    def load_state_dict(self, state):
        pass


@scenario(ranks=4)
def the_timeout_is_for_an_absent_rank_and_not_for_long_work():
    topology = Topology(dist.new_group(timeout=timedelta(seconds=3)))
    dist.barrier()
    checkpoints = Checkpoints("patience", {"slow": Slow(0 if RANK else 4)}, topology=topology)
    checkpoints.save(1)
    if RANK:
        with pytest.raises(CheckpointError, match="lost contact"):
            checkpoints.save(2)
    dist.barrier()


@scenario()
def all_ranks_wait_for_rank_0s_upload():
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            time.sleep(0.5)
            Path("upload-ended").touch()
            self.send_error(400)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.constants.ENDPOINT", url)
        patch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub = None if RANK else stepwell.Hub("me/model", token="t", endpoint=url, attempts=1)
        with (
            nullcontext() if RANK else pytest.warns(StepwellWarning, match="not uploaded"),
            pytest.raises(CheckpointError, match="not uploaded"),
            Checkpoints("uploading", {"model": Net()}, hub=hub) as checkpoints,
        ):
            checkpoints.save(1)
        assert Path("upload-ended").exists()
        server.shutdown()


@scenario()
def a_failure_before_the_ranks_exchange_anything_raises_on_all():
    job = Job("flat").to(1)
    checkpoints = job.checkpoints("failing")
    with pytest.raises(CheckpointError, match="not a whole number"):
        checkpoints.save("one" if RANK else 1)
    assert checkpoints.save(1).is_dir()


@scenario()
def a_frozen_offloaded_base_is_never_gathered():
    def start():
        model = Net()
        model.block.requires_grad_(False)
        stepper = Stepper(fsdp2(model, offload_policy=CPUOffloadPolicy(pin_memory=False)), RECIPE)
        state = {"model": model, "stepper": stepper}
        return stepper, Checkpoints(
            "offloaded", state, trainable_only=True, topology=Topology(NO_CPU)
        )

    stepper, checkpoints = start()
    step(stepper, window(0, RANK))
    resumed, again = start()
    with torch.profiler.profile() as profile:
        checkpoints.save(1)
        again.resume()
    assert not [event.name for event in profile.events() if "c10d" in event.name]
    assert_same_bits(weights_of(resumed.model), weights_of(stepper.model))
