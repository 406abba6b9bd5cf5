"""Tiny models of each kind that the libraries lay out differently, and how to open each."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SMALL, "intermediate_size": 24, "num_key_value_heads": 2}
TOKENS = torch.arange(1, 13).view(2, 6)

OWN_CODE = {
    "pebble.py": """
import torch
from transformers import PreTrainedModel

from .pebble_config import PebbleConfig

class Pebble(PreTrainedModel):
    config_class = PebbleConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(32, 4)
        self.q_proj = torch.nn.Linear(4, 4)
        self.post_init()

    def forward(self, input_ids):
        return (self.q_proj(self.embed(input_ids)),)
""",
    "pebble_config.py": """
from transformers import PreTrainedConfig

class PebbleConfig(PreTrainedConfig):
    model_type = "pebble"
""",
}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | options))


def experts(**options):
    sizes = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**DECODER | sizes | options)
    )


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def llava():
    vision = {**SMALL, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.LlamaConfig(**DECODER),
        image_token_index=31,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
    )


def flux():
    import diffusers

    sizes = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    sizes |= {"attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    return diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(2, 2, 4))


def run_text(model):
    return model(input_ids=TOKENS)[0]


def run_t5(model):
    return model(input_ids=TOKENS, decoder_input_ids=TOKENS)[0]


def run_llava(model):
    tokens = torch.cat([torch.full((2, 4), 31), TOKENS], 1)
    return model(input_ids=tokens, pixel_values=noise(2, 3, 8, 8))[0]


def run_unet(model):
    return model(noise(1, 4, 4, 4), 3, noise(1, 2, 8))[0]


def run_flux(model):
    inputs = noise(1, 3, 4), noise(1, 2, 8), noise(1, 8), torch.ones(1)
    return model(*inputs, torch.zeros(3, 3), torch.zeros(2, 3))[0]


@dataclass(frozen=True)
class Base:
    """A published model: `publish` writes its folder, and `load` is its `from_pretrained`."""

    publish: Callable
    load: Callable
    run: Callable = run_text


def built_by(make, run=run_text):
    def load(folder):
        model = _class_of(make).from_pretrained(folder)
        for param in model.parameters():  # mapped from the file, and alignment affects rounding
            param.data = param.data.clone()
        return model

    return Base(lambda folder: make().save_pretrained(folder), load, run)


@functools.cache
def _class_of(make):
    with torch.random.fork_rng():
        return type(make())


def publish_own_code(folder):
    folder.mkdir(parents=True)
    for name, code in OWN_CODE.items():
        (folder / name).write_text(code)
    classes = {"AutoConfig": "pebble_config.PebbleConfig", "AutoModel": "pebble.Pebble"}
    (folder / "config.json").write_text(json.dumps({"model_type": "pebble", "auto_map": classes}))
    tensors = {"embed.weight": noise(32, 4), "q_proj.weight": noise(4, 4), "q_proj.bias": noise(4)}
    save_file(tensors, folder / "model.safetensors")


def is_quantised(folder):
    return any("quantization_config" in path.read_text() for path in Path(folder).glob("config.*"))


def quantised(kind):
    def load(folder):
        from torchao.quantization import Int8WeightOnlyConfig

        options = {"device_map": "cpu"}
        if not is_quantised(folder):
            options["quantization_config"] = (
                transformers.TorchAoConfig(Int8WeightOnlyConfig())
                if kind == "torchao"
                else transformers.BitsAndBytesConfig(**{f"load_in_{kind}": True})
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        model.model.requires_grad_(False)
        # With AVX-512 BF16, bitsandbytes repacks layers in eval mode, and spoils their scales.
        for module in model.modules() if kind == "4bit" else ():
            module.support_avx512bf16_for_cpu = False
        return model

    sizes = {"hidden_size": 64, "intermediate_size": 64}
    return Base(lambda folder: llama(**sizes).save_pretrained(folder), load)


def load_quantised_flux(folder):
    import diffusers
    from torchao.quantization import Int8WeightOnlyConfig

    options = {"device_map": "cpu", "dtype": torch.float32}
    if not is_quantised(folder):
        config = Int8WeightOnlyConfig(version=2)
        options["quantization_config"] = diffusers.TorchAoConfig(config, ["proj_out"])
    model = diffusers.FluxTransformer2DModel.from_pretrained(folder, **options)
    model.requires_grad_(False).proj_out.requires_grad_(True)
    return model


BASES = {
    "dense": built_by(llama),
    "tied": built_by(functools.partial(llama, tie_word_embeddings=True)),
    "gpt2": built_by(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL))),
    "experts": built_by(experts),
    "mixtral": built_by(
        lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER))
    ),
    "encoder-decoder": built_by(t5, run_t5),
    "vision-language": built_by(llava, run_llava),
    "own code": Base(
        publish_own_code,
        lambda folder: transformers.AutoModel.from_pretrained(folder, trust_remote_code=True),
    ),
    "torchao": quantised("torchao"),
    "nf4": quantised("4bit"),
    "int8": quantised("8bit"),
    "torchao flux": Base(
        lambda folder: flux().save_pretrained(folder), load_quantised_flux, run_flux
    ),
    "unet": built_by(unet, run_unet),
    "flux": built_by(flux, run_flux),
}

_QV = {"target_modules": ["q_proj", "v_proj"]}
_LM = {"task_type": "CAUSAL_LM"}
_PROMPT = {"num_virtual_tokens": 3, **_LM}
METHODS = {
    "lora": ("LoraConfig", {"r": 2, **_QV}),
    "default lora": ("LoraConfig", {"r": 2, "bias": "all"}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True, "modules_to_save": ["lm_head"], **_QV}),
    "embedding lora": ("LoraConfig", {"r": 2, "target_modules": ["embed_tokens", "q_proj"]}),
    "expert lora": (
        "LoraConfig",
        {"r": 2, "target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
    ),
    "new tokens": ("LoraConfig", {"r": 2, "trainable_token_indices": [2, 3], **_QV}),
    "diffusion lora": ("LoraConfig", {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v"]}),
    "adalora": (
        "AdaLoraConfig",
        {"init_r": 4, "target_r": 2, "tinit": 0, "tfinal": 1, "total_step": 4, **_QV, **_LM},
    ),
    "ia3": ("IA3Config", {"feedforward_modules": [], **_QV}),
    "loha": ("LoHaConfig", {"r": 2, **_QV}),
    "lokr": ("LoKrConfig", {"r": 2, **_QV}),
    "oft": ("OFTConfig", {"oft_block_size": 4, **_QV}),
    "vera": ("VeraConfig", {"r": 4, **_QV}),
    "pvera": ("PveraConfig", {"r": 4, **_QV}),
    "seeded pvera": ("PveraConfig", {"r": 4, "generator_seed": 3, **_QV}),
    "shira": ("ShiraConfig", {"r": 2, **_QV}),
    "vblora": ("VBLoRAConfig", {"vector_length": 4, "num_vectors": 6, "r": 2, **_QV}),
    "norms": ("LNTuningConfig", _LM),
    "prompt": ("PromptTuningConfig", _PROMPT),
    "prefix": ("PrefixTuningConfig", _PROMPT),
    "p-tuning": ("PromptEncoderConfig", {"encoder_hidden_size": 8, **_PROMPT}),
}


@dataclass(frozen=True)
class Case:
    base: str
    method: str | None = None
    added: bool = False
    """Whether the adapter comes from the model's own `add_adapter`, and not from PEFT's wrapper."""

    def __str__(self):
        return "+".join(filter(None, [self.base, self.method, "added" * self.added]))

    def build(self, published, seed=0):
        """Adapters, and whole models that are not quantised, begin at values that `seed` picks."""
        import peft

        model = BASES[self.base].load(published(self.base))
        torch.manual_seed(seed)
        if self.method is None:
            with torch.no_grad():
                for param in (p for p in model.parameters() if p.requires_grad):
                    param.add_(0.01 * torch.randn_like(param))
            return model.train()
        kind, options = METHODS[self.method]
        config = getattr(peft, kind)(**options)
        if self.added:
            model.add_adapter(config)
            return model.train()
        return peft.get_peft_model(model, config).train()

    def save(self, model, folder):
        """As the model's own library does."""
        is_lora = self.added and self.method == "diffusion lora"
        if is_lora:
            model.is_quantized = False  # or diffusers refuses its own cast to the same dtype
        (model.save_lora_adapter if is_lora else model.save_pretrained)(folder)

    def open(self, published, folder):
        import peft

        load = BASES[self.base].load
        if self.method is None or (self.added and self.method != "diffusion lora"):
            return load(folder)
        model = load(published(self.base))
        if not self.added:
            return peft.PeftModel.from_pretrained(model, folder)
        name = "pytorch_lora_weights.safetensors"
        model.load_lora_adapter(str(folder), prefix=None, weight_name=name)
        return model

    def outputs(self, model):
        with torch.no_grad():
            outputs = BASES[self.base].run(model.eval())
        model.train()
        return outputs

    def train(self, model, optimizer, steps):
        for step in steps:
            (BASES[self.base].run(model).float() - step).square().mean().backward()
            optimizer.step()
            if self.method == "adalora":
                model.base_model.update_and_allocate(step)
            optimizer.zero_grad()


CASES = [
    *map(Case, BASES),
    *(
        Case("dense", each)
        for each in METHODS
        if each.split()[0] not in ("diffusion", "expert", "default")
    ),
    *(Case(base, "lora") for base in ("vision-language", "own code", "torchao", "nf4", "int8")),
    *(Case(base, "lora") for base in ("tied", "experts")),
    Case("encoder-decoder", "default lora"),
    Case("gpt2", "default lora"),
    Case("experts", "expert lora", added=True),
    Case("nf4", "lora", added=True),
    Case("torchao flux", "diffusion lora", added=True),
    Case("tied", "new tokens"),
    Case("experts", "expert lora"),
    Case("dense", "lora", added=True),
    Case("unet", "diffusion lora"),
    Case("unet", "diffusion lora", added=True),
    Case("flux", "diffusion lora", added=True),
]


def marked(cases, quick):
    """As pytest's parameters. Those whose names `quick` does not match are slow."""
    marks = {case: () if re.fullmatch(quick, str(case)) else pytest.mark.slow for case in cases}
    return [pytest.param(case, id=str(case), marks=marks[case]) for case in cases]


def publisher(root):
    """Gives the folder of each base, which is written at its first use."""

    def published(name):
        if not (folder := Path(root) / name.replace(" ", "_")).exists():
            with torch.random.fork_rng():
                torch.manual_seed(7)
                BASES[name].publish(folder)
        return folder

    return published


def contents(folder):
    """The shape and dtype of each tensor in each of the library's files of weights."""
    found = {}
    for path in Path(folder).glob("*.safetensors"):
        if path.name != "generators.safetensors":
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                found[path.name] = {k: (s.get_shape(), s.get_dtype()) for k, s in slices.items()}
    return found


def assert_opens_alike(case, published, folder, control):
    """`folder` has the files, keys and outputs of `control`, which the library itself wrote."""
    assert contents(folder) == contents(control)
    for path in (path for path in Path(control).iterdir() if path.suffix in (".json", ".py")):
        ours, theirs = (Path(folder) / path.name).read_text(), path.read_text()
        assert ours == theirs or _settings(ours) == _settings(theirs), path.name
    outputs = [case.outputs(case.open(published, each)) for each in (folder, control)]
    assert torch.equal(*outputs)


def _settings(text):
    """PEFT writes its sets in any order."""
    fields = json.loads(text)
    return fields | {
        key: sorted(fields[key] or ())
        for key in fields
        if key.startswith("target_") and key != "target_r"
    }
