"""What people do after a run: the best checkpoint, averages, and merged adapters."""

import itertools
import json
import shutil

import pytest
import torch
from models import BASES, Case, contents, experts, llama, marked
from safetensors.torch import load_file
from support import TinyModel, assert_same_bits, python, train

import stepwell
from stepwell import CheckpointError, Checkpoints, export_checkpoint


def masters(model, optimizer):
    return {name: optimizer.master(param) for name, param in model.named_parameters()}


def exported(folder, path, **options):
    shutil.rmtree(out := folder / "out", ignore_errors=True)
    export_checkpoint(path, out, **options)
    return load_file(out / "model.safetensors")


@pytest.fixture
def run(tmp_path):
    """Four checkpoints of a bf16 model, of which the second is best, and the masters of each."""
    model = TinyModel(torch.bfloat16)
    model.register_buffer("count", torch.tensor(0))
    stepper, seen = stepwell.Stepper(model, {"optimizer": {"lr": 1e-3}}), {}
    state = {"model": model, "stepper": stepper}
    with Checkpoints(tmp_path / "run", state, keep_best=stepwell.Best("loss"), keep=4) as saves:
        for step, loss in enumerate([0.5, 0.25, 0.75, 1.0], 1):
            train(stepper, 1)
            model.count += 1
            saves.save(step, {"loss": loss})
            seen[step] = masters(model, stepper.optimizer)
    return tmp_path / "run", seen


@pytest.mark.parametrize(("source", "steps"), [("", [2, 3, 4]), ("checkpoint-3", [2, 3])])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_an_average_is_the_mean_of_the_masters_rounded_once(run, tmp_path, source, steps, dtype):
    root, seen = run
    tensors = exported(tmp_path, root / source, average=len(steps), dtype=dtype)
    assert tensors["count"] == steps[-1]
    for name in seen[1]:
        mean = torch.stack([seen[step][name].double() for step in steps]).mean(0)
        assert_same_bits(tensors[name], mean.float().to(dtype or torch.bfloat16))


@pytest.mark.parametrize("case", marked([Case("experts"), Case("dense", "lora")], "experts"))
def test_the_ema_is_exported_in_the_librarys_layout(published, tmp_path, case):
    model = case.build(published)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    expected = {name: param.detach().clone() for name, param in trained.items()}
    optimizer = stepwell.AdamW(trained.values(), lr=0.1, ema_decay=0.75, backend="reference")
    for step in range(3):
        case.train(model, optimizer, [step])
        for name, param in trained.items():
            expected[name].lerp_(param.detach(), 0.25)
    Checkpoints(tmp_path / "run", {"model": model, "optimizer": optimizer}).save(3)
    export_checkpoint(tmp_path / "run", tmp_path / "out", ema=True)
    opened = case.open(published, tmp_path / "out").state_dict()
    torch.testing.assert_close({name: opened[name] for name in expected}, expected)


def test_a_schedule_free_run_exports_its_average_from_either_mode(tmp_path):
    model = TinyModel(torch.bfloat16)
    optimizer = stepwell.ScheduleFreeAdamW(model.parameters(), lr=0.1, backend="reference")
    for _ in range(3):
        model(torch.arange(8)).backward()
        optimizer.step()
    expected = {name: optimizer.average(param) for name, param in model.named_parameters()}
    with Checkpoints(tmp_path / "run", {"model": model, "optimizer": optimizer}) as checkpoints:
        training = checkpoints.save(1)
        optimizer.eval()
        evaluating = checkpoints.save(2)
    for folder, ema in itertools.product([training, evaluating], [False, True]):
        tensors = exported(tmp_path, folder, ema=ema, dtype=torch.float32)
        torch.testing.assert_close({name: tensors[name] for name in expected}, expected)


def test_the_commands_show_metrics_and_take_the_options(run, tmp_path):
    from typer.testing import CliRunner

    from stepwell.cli.main import app

    def cli(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    shown = cli("inspect", run[0])
    assert "checkpoint-2 (best)\n  kind: stepwell\n  step: 2\n  metrics: loss 0.25\n" in shown
    assert shown.count("(best)") == 1
    for flags, count in [("--best", 2), ("--average 3 --entry model", 4), ("--to trainer", 4)]:
        cli("export", run[0], out := tmp_path / flags, *flags.split())
        assert load_file(out / "model.safetensors")["count"] == count
        assert (out / "optimizer.pt").exists() == ("trainer" in flags)


@pytest.mark.slow
def test_every_export_reads_from_a_bucket_and_writes_to_one(published, tmp_path):
    from stores import moto, new_url, s3_options

    with moto() as port:
        cloud = {"storage_options": s3_options(port)}
        for case, choices in [
            (Case("experts"), [{}, {"average": 2}, {"best": True}, {"to": "trainer"}]),
            (Case("dense", "lora"), [{"merge_lora": True}]),
        ]:
            model, roots = case.build(published), [tmp_path / str(case), new_url()]
            optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
            state, best = {"model": model, "optimizer": optimizer}, stepwell.Best("loss", count=2)
            with (
                Checkpoints(roots[0], state, keep_best=best) as here,
                Checkpoints(roots[1], state, keep_best=best, **cloud) as there,
            ):
                for step in (1, 2):
                    case.train(model, optimizer, [step])
                    here.save(step, {"loss": step}), there.save(step, {"loss": step})
            for number, options in enumerate(choices):
                local = export_checkpoint(roots[0], tmp_path / f"{case}{number}", **options)
                remote = export_checkpoint(roots[1], out := new_url(), **options, **cloud)
                for ours, theirs in zip(local, remote, strict=True):
                    assert ours.read_bytes() == theirs.read_bytes() or "state.json" in ours.name
                if case.method is None:
                    Checkpoints(tmp_path / "new", {"model": model}, **cloud).resume(
                        out, weights_only=True
                    )
                    opened = case.open(published, local[0].parent)
                    assert torch.equal(case.outputs(model), case.outputs(opened))


def test_best_takes_the_best_checkpoint(run, tmp_path):
    root, seen = run
    tensors = exported(tmp_path, root, best=True, dtype=torch.float32)
    assert_same_bits({name: tensors[name] for name in seen[2]}, seen[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": 5}, "only 4 up to"),
        ({"average": 0}, "give 1 or more"),
        ({"average": 2, "best": True}, "one of them"),
        ({"ema": True}, "ema_decay"),
        ({"merge_lora": True}, "holds no adapter"),
        ({"base": "somewhere"}, "add --merge-lora"),
        ({"to": "trainers"}, "did you mean 'trainer'"),
        ({"to": "trainer", "average": 2}, "does not go with"),
        ({"dtype": torch.int8}, "floating-point"),
    ],
)
def test_an_export_that_cannot_be_right_is_refused_and_leaves_nothing(run, options, message):
    with pytest.raises(CheckpointError, match=message):
        export_checkpoint(run[0], run[0].with_name("out"), **options)
    assert [path.name for path in run[0].parent.iterdir()] == ["run"]


def test_best_is_refused_for_a_run_without_one(tmp_path):
    Checkpoints(tmp_path / "run", {"model": TinyModel()}).save(1, {"loss": 1})
    with pytest.raises(CheckpointError, match="records no best"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", best=True)


def test_checkpoints_of_different_models_are_not_averaged(published, tmp_path):
    case = Case("dense", "adalora")
    with Checkpoints(tmp_path / "run", {"model": (model := case.build(published))}) as checkpoints:
        for step in (1, 2):
            kept = [step == 1, step == 2, True, True]
            layer = "model.layers.0.self_attn.q_proj.lora_E"
            model.peft_config["default"].rank_pattern = {layer: kept}
            checkpoints.save(step)
    with pytest.raises(CheckpointError, match="differ in the adapter's rank_pattern"):
        exported(tmp_path, tmp_path / "run", average=2)


def test_an_average_with_a_damaged_checkpoint_is_refused(run, tmp_path):
    file = run[0] / "checkpoint-3/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(CheckpointError, match=r"checkpoint-3.*hash"):
        exported(tmp_path, run[0], average=2)


@pytest.mark.parametrize("by_stepper", [False, True])
def test_each_entry_is_exported_from_its_own_masters(tmp_path, by_stepper):
    state, expected = {}, {}
    for seed, name in enumerate(["model", "critic"]):
        model = state[name] = TinyModel(torch.bfloat16, seed=seed)
        train(stepper := stepwell.Stepper(model, {}), 2)
        state[f"{name}_optimizer"] = stepper if by_stepper else stepper.optimizer
        expected[name] = masters(model, stepper.optimizer)
    folder = Checkpoints(tmp_path / "run", state).save(2)
    for name, weights in expected.items():
        tensors = exported(tmp_path, folder, entry=name, dtype=torch.float32)
        assert_same_bits({key: tensors[key] for key in weights}, weights)


@pytest.mark.parametrize("only_trained", [False, True])
def test_diffusers_ema_model_is_exported_under_the_models_names(tmp_path, only_trained):
    from diffusers.training_utils import EMAModel

    model, other = TinyModel(), TinyModel(seed=1)
    first, *names = dict(model.named_parameters())
    model.get_parameter(first).requires_grad_(False)
    ema = EMAModel(list(other.parameters())[only_trained:])
    folder = Checkpoints(tmp_path / "run", {"model": model, "ema": ema}).save(1)
    tensors = exported(tmp_path, folder, entry="ema")
    assert all(tensors[name].equal(other.get_parameter(name)) for name in names)
    assert tensors[first].equal((model if only_trained else other).get_parameter(first))


def test_experts_are_split_from_their_masters(tmp_path):
    case, model = Case("experts"), experts().bfloat16()
    case.train(model, optimizer := stepwell.AdamW(model.parameters()), range(2))
    Checkpoints(tmp_path / "run", {"model": model, "optimizer": optimizer}).save(2)
    export_checkpoint(tmp_path / "run", tmp_path / "out", dtype=torch.float32)
    opened = type(model).from_pretrained(tmp_path / "out")
    assert_same_bits(dict(opened.state_dict()), masters(model, optimizer))


def test_a_quantised_model_is_not_cast(published, tmp_path):
    Checkpoints(tmp_path / "run", {"model": Case("torchao").build(published)}).save(1)
    with pytest.raises(CheckpointError, match="quantised"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", dtype=torch.float16)


MERGES = [
    *(Case("dense", each) for each in ("lora", "dora", "embedding lora", "new tokens")),
    *(Case("dense", each) for each in ("ia3", "loha", "lokr")),
    *(Case("tied", each) for each in ("lora", "dora", "embedding lora", "new tokens")),
    *(Case(base, "lora") for base in ("vision-language", "own code", "experts")),
    Case("experts", "expert lora"),
    Case("encoder-decoder", "default lora"),
    Case("gpt2", "default lora"),
    Case("dense", "lora", added=True),
    Case("unet", "diffusion lora"),
    Case("flux", "diffusion lora", added=True),
]


def trained(case, published, root):
    with Checkpoints(root, {"model": (model := case.build(published))}) as checkpoints:
        case.train(model, torch.optim.Adam(model.parameters(), lr=0.05), range(2))
        checkpoints.save(2)
    return model


@pytest.mark.parametrize("case", marked(MERGES, r"tied\+dora|experts\+expert lora|flux.*"))
def test_a_merged_model_opens_alone_with_the_adapters_outputs(published, tmp_path, case):
    model = trained(case, published, tmp_path / "run")
    export_checkpoint(tmp_path / "run", tmp_path / "out", merge_lora=True, trust_remote_code=True)
    opened = BASES[case.base].load(tmp_path / "out")
    torch.testing.assert_close(case.outputs(opened), case.outputs(model), atol=1e-5, rtol=1e-4)
    if case.base != "tied":
        assert contents(tmp_path / "out") == contents(published(case.base))


def test_pefts_own_folder_merges_as_peft_merges_it(published, tmp_path):
    model = trained(Case("dense", "lora"), published, tmp_path / "run")
    model.save_pretrained(tmp_path / "theirs")
    tensors = exported(tmp_path, tmp_path / "theirs", merge_lora=True)
    assert_same_bits(tensors, dict(model.merge_and_unload().state_dict()))


def test_an_adapter_of_a_quantised_base_merges_into_the_whole_one(published, tmp_path):
    import peft

    trained(Case("torchao", "lora"), published, tmp_path / "run")
    tensors = exported(tmp_path, tmp_path / "run", merge_lora=True)
    whole = BASES["dense"].load(published("torchao"))
    expected = peft.PeftModel.from_pretrained(whole, tmp_path / "run/checkpoint-2")
    assert_same_bits(tensors, dict(expected.merge_and_unload().state_dict()))
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_a_new_head_is_merged_in_with_its_config(published, tmp_path):
    import peft
    from transformers import AutoModelForSequenceClassification as Classifier

    base = Classifier.from_pretrained(published("dense"), num_labels=3, pad_token_id=0)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    Checkpoints(tmp_path / "run", {"model": (model := peft.get_peft_model(base, config))}).save(1)
    export_checkpoint(tmp_path / "run", tmp_path / "out", merge_lora=True)
    opened, case = Classifier.from_pretrained(tmp_path / "out"), Case("dense")
    torch.testing.assert_close(case.outputs(opened), case.outputs(model))


def test_a_merge_runs_a_models_own_code_only_if_told_to(published, tmp_path):
    trained(Case("own code", "lora"), published, tmp_path / "run")
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", merge_lora=True)


def test_a_base_in_the_hubs_cache_is_found_without_asking_the_hub(published, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--tiny"
    shutil.copytree(published("dense"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", None)
    model = Case("dense", "lora").build(published)
    model.peft_config["default"].base_model_name_or_path = "someone/tiny"
    folder = Checkpoints(tmp_path / "run", {"model": model}).save(1)
    assert '"someone/tiny"' in (folder / "adapter_config.json").read_text()
    tensors = exported(tmp_path, folder, merge_lora=True)
    assert_same_bits(tensors, dict(model.merge_and_unload().state_dict()))


def test_a_merge_checks_its_base(published, tmp_path):
    shutil.copytree(published("dense"), base := tmp_path / "base")
    trained(Case("dense", "lora"), lambda name: base, tmp_path / "run")
    llama().save_pretrained(base)
    with pytest.raises(CheckpointError, match="trained on another base"):
        exported(tmp_path, tmp_path / "run", merge_lora=True)
    with pytest.raises(CheckpointError, match="merge_and_unload"):
        exported(tmp_path, tmp_path / "run", merge_lora=True, base=base)
    shutil.rmtree(base)
    with pytest.raises(CheckpointError, match=r"not on this machine.*--base"):
        exported(tmp_path, tmp_path / "run", merge_lora=True)
    assert exported(tmp_path, tmp_path / "run", merge_lora=True, base=published("dense"))


def test_a_method_that_cannot_be_merged_is_refused(published, tmp_path):
    trained(Case("dense", "prompt"), published, tmp_path / "run")
    with pytest.raises(CheckpointError, match="this adapter is PROMPT_TUNING"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", merge_lora=True)


PEAKS = """
    import sys, peft, torch, transformers, stepwell
    from support import memory_bytes, reset_peak_memory
    transformers.Qwen3MoeForCausalLM, peft.get_peft_model, stepwell.export_checkpoint
    stepwell.AdamW([torch.ones(1)], backend="reference")  # imports are no part of the peak
    root = sys.argv[1]
    for name, options in {
        "run": {"dtype": torch.bfloat16},
        "run/checkpoint-2": {"average": 2},
        "run/checkpoint-1": {"to": "trainer"},
        "lora": {"merge_lora": True},
    }.items():
        reset_peak_memory()
        before = memory_bytes("VmRSS")
        stepwell.export_checkpoint(f"{root}/{name}", f"{root}/out-{min(options)}", **options)
        print(memory_bytes("VmHWM") - before)
"""


@pytest.mark.slow
def test_no_export_holds_the_model_in_memory(tmp_path):
    import peft

    model = experts(hidden_size=256, moe_intermediate_size=256, num_hidden_layers=20)
    size = sum(param.nbytes for param in model.parameters())
    optimizer = stepwell.AdamW(model.parameters(), state_bits=8, backend="reference")
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    with Checkpoints(tmp_path / "run", {"model": model, "optimizer": optimizer}) as checkpoints:
        model.name_or_path = str(checkpoints.save(1))
        checkpoints.save(2)
    lora = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    Checkpoints(tmp_path / "lora", {"model": lora}).save(1)
    peaks = list(map(int, python(PEAKS, tmp_path).split()))
    assert size > 180e6
    print(size, peaks)
    assert max(peaks) < size / 2, peaks


def test_a_run_exports_its_newest_checkpoint_and_not_the_weights_beside_it(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "run")
    torch.nn.init.normal_(model.lm_head.weight)
    Checkpoints(tmp_path / "run", {"model": model}).save(8)
    assert_same_bits(exported(tmp_path, tmp_path / "run")["lm_head.weight"], model.lm_head.weight)


def test_a_mean_covers_every_dtype(tmp_path):
    dtypes = [torch.complex64, torch.float64, torch.float16, torch.bfloat16]
    model = torch.nn.ParameterList(torch.zeros(2, dtype=dtype) for dtype in dtypes)
    with Checkpoints(tmp_path / "run", {"model": model}) as checkpoints:
        for step in (1, 2):
            for param in model:
                param.data.fill_(step)
            checkpoints.save(step)
    mean = exported(tmp_path, tmp_path / "run", average=2)
    assert_same_bits(mean, {str(n): torch.full((2,), 1.5, dtype=d) for n, d in enumerate(dtypes)})


def test_a_merge_has_added_tokens_and_the_runs_generation_config(tmp_path):
    import peft
    import transformers

    llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(28, mean_resizing=False)
    base.generation_config.eos_token_id = 27
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    Checkpoints(tmp_path / "run", {"model": model}).save(1)
    export_checkpoint(tmp_path / "run", tmp_path / "out", merge_lora=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
    assert merged.generation_config.eos_token_id == 27
