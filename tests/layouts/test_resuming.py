"""What `load_state_dict` takes, a resume takes, and whatever changes in training is saved."""

import copy
import io
import shutil
from pathlib import Path

import pytest
import torch
from models import TOKENS, Case, llama
from support import assert_same_bits
from torch import nn
from torch.ao import quantization
from torch.optim.swa_utils import AveragedModel

from stepwell import CheckpointError, Checkpoints, export_checkpoint


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 2))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("weights/*"))


def by_version(model):
    with torch.no_grad():
        model[0].weight.mul_(0.5)


def through_data(model):
    model[0].weight.data[3, 5] += 1


def by_replacing(model):
    model[0].weight = nn.Parameter(torch.ones(64, 64), requires_grad=False)


def by_a_spell_of_training(model):
    model[0].requires_grad_(True)
    model(torch.ones(64)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model[0].requires_grad_(False)


@pytest.mark.parametrize("change", [by_version, through_data, by_replacing, by_a_spell_of_training])
@pytest.mark.parametrize("saved_before", [False, True])
def test_a_frozen_tensor_that_changes_is_saved_from_then_on(tmp_path, change, saved_before):
    with Checkpoints(tmp_path, {"model": (model := net())}, trainable_only=True) as checkpoints:
        assert not saved_before or size_of(checkpoints.save(1)) < 2000
        change(model)
        checkpoints.save(2)
    for step in (3, 4):  # a run that has resumed the change keeps saving it
        with Checkpoints(tmp_path, {"model": (other := net())}, trainable_only=True) as checkpoints:
            checkpoints.resume()
            assert_same_bits(other.state_dict(), model.state_dict())
            checkpoints.save(step)


def test_a_layer_that_is_frozen_midway_is_saved(tmp_path):
    model = net().requires_grad_(True)
    with Checkpoints(tmp_path, {"model": model}, trainable_only=True) as checkpoints:
        by_a_spell_of_training(model)
        checkpoints.save(1)
    Checkpoints(tmp_path, {"model": (other := net(seed=1))}).resume()
    assert_same_bits(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", [AveragedModel, copy.deepcopy])
def test_an_ema_is_kept_and_an_unchanged_reference_is_left_out(tmp_path, kind):
    def state():
        ema, reference = kind(model := net()), net(seed=2)
        return {
            "model": model,
            "ema": ema.requires_grad_(False),
            "ref": reference.requires_grad_(False),
        }

    with Checkpoints(tmp_path, first := state(), trainable_only=True) as checkpoints:
        for param in first["ema"].parameters():
            param.data.mul_(0.9)
        assert not (checkpoints.save(1) / "weights/ref.safetensors").exists()
    Checkpoints(tmp_path, second := state(), trainable_only=True).resume()
    assert_same_bits(second["ema"].state_dict(), first["ema"].state_dict())


def test_an_ema_that_is_first_seen_after_training_began_is_kept(tmp_path):
    def state():
        optimizer = torch.optim.Adam((model := net())[1].parameters())
        return {"model": model, "ema": net().requires_grad_(False), "optimizer": optimizer}

    first = state()
    first["model"](torch.ones(64)).sum().backward()
    first["optimizer"].step()
    first["ema"][1].weight.lerp_(first["model"][1].weight.detach(), 0.1)
    Checkpoints(tmp_path, first, trainable_only=True).save(1)
    Checkpoints(tmp_path, second := state(), trainable_only=True).resume()
    assert_same_bits(second["ema"].state_dict(), first["ema"].state_dict())


def test_a_base_that_an_adapter_was_merged_into_resumes_and_its_export_says_so(published, tmp_path):
    case = Case("dense", "lora")
    with Checkpoints(tmp_path / "run", {"model": (model := case.build(published))}) as checkpoints:
        case.train(model, torch.optim.SGD(model.parameters(), lr=1), range(2))
        layer = model.base_model.model.model.layers[0].self_attn.q_proj
        layer.base_layer.weight.data += layer.get_delta_weight("default")  # as ReLoRA does
        checkpoints.save(2)
    Checkpoints(tmp_path / "run", {"model": (other := case.build(published, 1))}).resume()
    assert_same_bits(other.state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match=r"q_proj.base_layer.weight changed.*--merge-lora"):
        export_checkpoint(tmp_path / "run", tmp_path / "adapter")
    export_checkpoint(tmp_path / "run", tmp_path / "merged", merge_lora=True)
    merged = Case("dense").open(published, tmp_path / "merged")
    torch.testing.assert_close(case.outputs(merged), case.outputs(model))


class Queue(nn.Module):
    """A buffer that grows, and one that is absent at first."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.empty(0, 4))
        self.register_buffer("centre", None)

    def forward(self, x):
        self.seen, self.centre = torch.cat([self.seen, x]), x.mean(0)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen, self.centre = (state[prefix + name].clone() for name in ("seen", "centre"))
        super()._load_from_state_dict(state, prefix, *rest)


class OwnKeys(nn.Linear):
    """A state dict with no options, other keys, and values that are copies."""

    def state_dict(self):
        return {"packed": torch.cat([self.weight.detach(), self.bias.detach()[:, None]], 1)}

    def load_state_dict(self, state):
        self.weight.data, self.bias.data = state["packed"][:, :-1], state["packed"][:, -1]


class Holder(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.register_buffer("held", make(torch.randn(4, 4) * torch.eye(4)))

    def forward(self, x):
        pass


class Running(Holder):
    def forward(self, x):
        self.held = self.held + x.double().sum()


def int8(per_channel):
    model = nn.Sequential(nn.Linear(4, 4))
    config = quantization.per_channel_dynamic_qconfig if per_channel else None
    return quantization.quantize_dynamic(model, config and {nn.Linear: config})


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := nn.Linear(4, 4), Int8WeightOnlyConfig())
    return model


MODULES = {
    "growing buffers": Queue,
    "compiled": lambda: nn.Sequential(torch.compile(Queue(), backend="eager")),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    "observer": lambda: quantization.PerChannelMinMaxObserver(ch_axis=1),
    "own keys": lambda: OwnKeys(4, 2),
    "parametrised": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "sparse": lambda: Holder(torch.Tensor.to_sparse),
    "sparse rows": lambda: Holder(torch.Tensor.to_sparse_csr),
    "complex128": lambda: Holder(lambda t: t.to(torch.complex128)),
    "float8 scales": lambda: Holder(lambda t: t.abs().to(torch.float8_e8m0fnu)),
    "a buffer that widens": lambda: Running(torch.clone),
    "int8": lambda: int8(per_channel=False),
    "int8 by channel": lambda: int8(per_channel=True),
    "torchao": torchao_int8,
}


def comparable(value):
    if isinstance(value, dict | tuple):
        return [comparable(each) for each in (value.items() if isinstance(value, dict) else value)]
    if not isinstance(value, torch.Tensor):
        return value
    is_coded = value.is_quantized or type(value) is not torch.Tensor
    return value.dequantize() if is_coded else value.to_dense()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(beta|deprecated)")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_resumes_whatever_its_own_loader_takes(tmp_path, name):
    first, second = MODULES[name](), MODULES[name]()
    with torch.compiler.set_stance("force_eager"):
        first(torch.randn(5, 4))
    Checkpoints(tmp_path, {"model": first}).save(1)
    Checkpoints(tmp_path, {"model": second}).resume()
    assert_same_bits(comparable(second.state_dict()), comparable(first.state_dict()))


def test_extra_state_in_a_stream_of_bytes_comes_back(tmp_path):
    class Noted(nn.Linear):
        note = b""

        def get_extra_state(self):
            return io.BytesIO(self.note)

        def set_extra_state(self, state):
            self.note = state.read()

    (first := Noted(1, 1)).note = b"scales"
    Checkpoints(tmp_path, {"model": first}).save(1)
    Checkpoints(tmp_path, {"model": (second := Noted(1, 1))}).resume()
    assert second.note == b"scales"


def test_old_keys_go_to_the_modules_own_hooks(tmp_path):
    with pytest.warns(FutureWarning):
        old = nn.utils.weight_norm(nn.Linear(4, 4))
    Checkpoints(tmp_path, {"model": old}).save(1)
    new = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    Checkpoints(tmp_path, {"model": new}).resume()
    assert torch.equal(new(torch.ones(4)), old(torch.ones(4)))


@pytest.mark.parametrize(
    ("other", "message"),
    [(nn.Linear(4, 5), "size mismatch"), (nn.Linear(4, 4, bias=False), r"also has bias")],
)
def test_what_a_modules_own_loader_refuses_is_refused(tmp_path, other, message):
    Checkpoints(tmp_path, {"model": nn.Linear(4, 4)}).save(1)
    other.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(CheckpointError, match=message):
        Checkpoints(tmp_path, {"model": other}).resume()


def test_a_model_that_its_library_cannot_write_still_resumes_with_a_warning(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    for model in (models := [llama(), llama()]):
        quantize_(model, Int8WeightOnlyConfig())
    with pytest.warns(UserWarning, match="will resume, but from_pretrained cannot open it"):
        folder = Checkpoints(tmp_path, {"model": models[0]}).save(1)
    assert not (folder / "config.json").exists()
    Checkpoints(tmp_path, {"model": models[1]}).resume()
    assert torch.equal(*(model(TOKENS).logits for model in models))


def released_lora(base):
    import peft

    model = nn.Sequential(nn.Linear(3, 2))
    for param in model.parameters():
        nn.init.constant_(param, base)
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["0"]))


def test_a_released_adapter_resumes_exports_and_knows_its_base(tmp_path):
    """Release 0.1.0 wrote this from `released_lora(0.5)`, with both matrices set to 2."""
    import peft

    shutil.copytree(Path(__file__).parent / "format-1-lora", tmp_path / "run/checkpoint-1")
    Checkpoints(tmp_path / "run", {"model": (model := released_lora(0.5))}).resume()
    export_checkpoint(tmp_path / "run", tmp_path / "out")
    opened = peft.PeftModel.from_pretrained(released_lora(0.5).unload(), tmp_path / "out")
    for each in (model, opened):
        assert each(torch.ones(3)).tolist() == [2 + 8 * 12] * 2
    with pytest.raises(CheckpointError, match="another base"):
        Checkpoints(tmp_path / "run", {"model": released_lora(0.25)}).resume()
