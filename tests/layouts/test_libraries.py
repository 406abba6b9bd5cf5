"""Beyond the matrix: several modules and adapters, large files, wrappers, and published folders."""

import json

import pytest
import torch
import transformers
from models import SMALL, Case, assert_opens_alike, contents, experts, llama, unet
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stepwell import CheckpointError, Checkpoints, export_checkpoint
from stepwell.checkpoint.layouts import base

LORA = Case("dense", "lora")


def assert_same_weights(first, second):
    assert_same_bits(dict(first.state_dict()), dict(second.state_dict()))


def randomised(model):
    for name, param in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(param)
    return model


def test_every_module_has_a_folder_that_its_library_opens(published, tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        modules = {"model": llama(), "critic": experts(), "unet": unet(), "state": llama()}
        return modules | {"policy": randomised(LORA.build(published, seed))}

    folder = Checkpoints(tmp_path / "run", first := state(0)).save(1)
    Checkpoints(tmp_path / "run", second := state(1)).resume()
    for name, model in first.items():
        assert_same_weights(second[name], model)
        export_checkpoint(folder, tmp_path / name, entry=name)
        within = {"model": "", "state": "modules/state"}.get(name, name)
        for path in (folder / within, tmp_path / name):
            is_lora = name == "policy"
            opened = LORA.open(published, path) if is_lora else type(model).from_pretrained(path)
            assert_same_weights(opened, model)
    assert not (tmp_path / "policy/config.json").exists()
    with pytest.raises(CheckpointError, match="did you mean 'critic'"):
        export_checkpoint(folder, tmp_path / "out", entry="critik")


@pytest.mark.parametrize("case", [Case("experts"), LORA], ids=str)
def test_torchs_ema_opens_as_the_model_within(published, tmp_path, case):
    def state(seed):
        return {"ema": torch.optim.swa_utils.AveragedModel(randomised(case.build(published, seed)))}

    (first := state(0))["ema"].n_averaged += 3
    folder = Checkpoints(tmp_path / "run", first).save(1)
    export_checkpoint(folder, tmp_path / "out")
    for path in (folder / "ema", tmp_path / "out"):
        assert_same_weights(case.open(published, path), first["ema"].module)
    Checkpoints(tmp_path / "run", second := state(1)).resume()
    assert_same_weights(second["ema"], first["ema"])


@pytest.mark.slow
def test_split_experts_are_fetched_from_a_bucket_once():
    from stores import Proxy, moto, new_url, s3_options

    sizes = {"hidden_size": 256, "moe_intermediate_size": 384, "num_experts": 96}
    model, other, root = experts(**sizes), experts(**sizes), new_url()
    with moto() as port, Proxy(port) as proxy:
        with Checkpoints(root, {"model": model}, storage_options=s3_options(port)) as checkpoints:
            checkpoints.save(1)
        Checkpoints(root, {"model": other}, storage_options=s3_options(proxy.server_port)).resume()
    assert proxy.fetched < 1.05 * sum(param.nbytes for param in model.parameters())
    assert_same_weights(other, model)


@pytest.mark.parametrize("make", [experts, unet])
def test_large_files_are_sharded_with_an_index(tmp_path, monkeypatch, make):
    monkeypatch.setattr(base, "MAX_SHARD_SIZE", 9000)
    with Checkpoints(tmp_path / "run", {"model": (model := make())}, background=True) as saves:
        folder = saves.save(1)
    export_checkpoint(folder, tmp_path / "out", max_shard_size=6000)
    assert 1 < len(contents(folder)) < len(contents(tmp_path / "out"))
    assert not (folder / "weights").exists()  # nothing is written twice
    for path in (folder, tmp_path / "out"):
        assert_same_weights(type(model).from_pretrained(path), model)
        Checkpoints(tmp_path / "new", {"model": (other := make())}).resume(path, weights_only=True)
        assert_same_weights(other, model)


def test_a_background_save_keeps_the_config_in_a_files_header(published, tmp_path):
    case = Case("unet", "diffusion lora", added=True)
    model = randomised(case.build(published))
    with Checkpoints(tmp_path, {"model": model}, background=True) as checkpoints:
        folder = checkpoints.save(1)
    assert torch.equal(case.outputs(case.open(published, folder)), case.outputs(model))


@pytest.mark.parametrize("case", [Case("experts"), Case("dense", "dora")], ids=str)
@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_wrapped_blocks_change_no_key(published, tmp_path, case, wrap):
    case.save(model := randomised(case.build(published)), tmp_path / "control")
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    layers[0] = wrap(layers[0])
    folder = Checkpoints(tmp_path / "run", {"model": model}).save(1)
    assert_opens_alike(case, published, folder, tmp_path / "control")
    Checkpoints(tmp_path / "new", {"model": model}).resume(tmp_path / "control", weights_only=True)


def test_each_adapter_is_saved_where_peft_puts_it(published, tmp_path):
    import peft

    def build(seed):
        model = LORA.build(published, seed)
        model.add_adapter("ref", peft.LoraConfig(r=3, target_modules=["k_proj"]))
        return randomised(model)

    folder = Checkpoints(tmp_path / "run", {"model": (model := build(0)), "ref": llama()}).save(1)
    model.save_pretrained(control := tmp_path / "control")
    for within in ("", "ref"):
        assert_opens_alike(LORA, published, folder / within, control / within)
    assert (folder / "modules/ref/config.json").exists()
    for path in (folder, control):
        Checkpoints(tmp_path / "new", {"model": (other := build(1))}).resume(
            path, weights_only=True
        )
        assert_same_weights(other, model)


def test_a_lone_named_adapter_opens_from_the_top_and_from_its_folder(published, tmp_path):
    import peft

    def build():
        config = peft.LoraConfig(r=2, init_lora_weights=False)
        return peft.get_peft_model(
            Case("dense").open(published, published("dense")), config, "mine"
        )

    folder = Checkpoints(tmp_path / "run", {"model": (model := build())}).save(1)
    model.save_pretrained(tmp_path / "control")
    for path in (folder, folder / "mine"):
        assert_opens_alike(LORA, published, path, tmp_path / "control/mine")
    checkpoints = Checkpoints(tmp_path / "new", {"model": (other := build())})
    checkpoints.resume(tmp_path / "control", weights_only=True)
    assert_same_weights(other, model)


@pytest.mark.parametrize("added", [False, True])
def test_a_layer_that_is_trained_beside_an_adapter_opens_with_it(published, tmp_path, added):
    case = Case("dense", "lora", added)
    model = case.build(published)
    next(m for n, m in model.named_modules() if n.endswith("model.norm")).requires_grad_(True)
    case.train(model, torch.optim.SGD(model.parameters(), lr=1), range(2))
    folder = Checkpoints(tmp_path, {"model": model}).save(1)
    assert torch.equal(case.outputs(case.open(published, folder)), case.outputs(model))


def test_resized_embeddings_go_with_the_adapter(published, tmp_path):
    import peft

    def resized(seed):
        torch.manual_seed(seed)
        model = Case("dense").open(published, published("dense"))
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(0), peft.LoraConfig(r=2))
    folder = Checkpoints(tmp_path / "run", {"model": model}).save(1)
    assert_same_weights(peft.PeftModel.from_pretrained(resized(1), folder), model)
    other = peft.get_peft_model(resized(2), peft.LoraConfig(r=2))
    Checkpoints(tmp_path / "run", {"model": other}).resume()
    assert_same_weights(other, model)


def test_an_adapter_with_another_scale_is_refused(published, tmp_path):
    LORA.save(model := LORA.build(published), tmp_path / "theirs")
    model.peft_config["default"].lora_alpha = 99
    with pytest.raises(CheckpointError, match="lora_alpha=8, and this one has 99"):
        Checkpoints(tmp_path / "run", {"model": model}).resume(
            tmp_path / "theirs", weights_only=True
        )


def test_a_published_folder_with_old_names_loads_as_from_pretrained_loads_it(tmp_path):
    def bert():
        return transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=8))

    (model := bert()).save_pretrained(tmp_path / "theirs")
    tensors = load_file(file := tmp_path / "theirs/model.safetensors")
    old = {f"bert.{key}".replace("Norm.weight", "Norm.gamma"): t for key, t in tensors.items()}
    save_file(old | {"bert.embeddings.position_ids": torch.arange(4)}, file)
    Checkpoints(tmp_path / "run", {"model": (other := bert())}).resume(
        file.parent, weights_only=True
    )
    assert_same_weights(other, model)


def test_a_mixture_that_lacks_an_expert_is_refused_before_anything_changes(tmp_path):
    experts().save_pretrained(tmp_path / "theirs")
    tensors = load_file(file := tmp_path / "theirs/model.safetensors")
    save_file({key: t for key, t in tensors.items() if "experts.3.up" not in key}, file)
    with pytest.raises(CheckpointError, match="cannot convert its tensors"):
        Checkpoints(tmp_path / "run", {"model": experts()}).resume(file.parent, weights_only=True)


def test_a_config_that_transformers_would_refuse_to_save_does_not_stop_a_save(tmp_path):
    (model := llama()).generation_config.temperature = 0.3  # without do_sample
    folder = Checkpoints(tmp_path, {"model": model}).save(1)
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.3
