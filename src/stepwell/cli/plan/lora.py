"""The LoRA that another framework's config asks for, which decides what is trained."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import torch
import yaml
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError
from transformers import Conv1D, PreTrainedModel

from stepwell import StepwellError
from stepwell.cli.extras import require
from stepwell.errors import listing
from stepwell.text import read_text

Config = dict[str, Any]

_ALL = "all-linear"
_SIGN = re.compile(
    r"(^|\.)(lora_(r|rank)|lora\.rank|adapter|network_(module|dim)|peft_config\.name"
    r"|finetuning_type|tuner_type|train_type)$"
)
"""The keys by which a config trains less than the whole model, unless they say 0 or "full"."""
_UNREAD = re.compile(
    r"\w*(target_parameters|target_regex|layers_to_transform|rank_pattern|layer_replication)"
    r"|lora_model_dir|lora_adapter_path|adapter_name_or_path|adapters|use_llama_pro"
)
"""The keys that change a LoRA's size in ways that are not worked out here."""
_QUANTISED = ("load_in_4bit", "load_in_8bit", "quantization_bit", "quant_bits", "quant_config")

_Names = Annotated[
    list[str],
    BeforeValidator(lambda names: re.findall(r"[^\s,]+", names) if type(names) is str else names),
]


def _keys(default: object, *names: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Lora(BaseModel):
    """In the spellings of axolotl, TRL, LLaMA-Factory, ms-swift and verl."""

    rank: Annotated[int, Field(gt=0)] = _keys(..., "lora_r", "lora_rank", "r")
    targets: _Names = _keys([], "lora_target_modules", "lora_target", "target_modules")
    all_linear: bool = _keys(False, "lora_target_linear")
    excluded: str | list[str] | None = _keys(None, "exclude_modules")
    whole: _Names = _keys([], "lora_modules_to_save", "modules_to_save", "additional_target")
    dora: bool = _keys(False, "use_dora", "peft_use_dora")

    @classmethod
    def on_every_layer(cls, rank: int) -> Self:
        return cls.model_validate({"r": rank, "target_modules": _ALL})

    def add_to(self, model: PreTrainedModel) -> torch.nn.Module:
        require("peft", "counting a LoRA")
        from peft import LoraConfig, get_peft_model

        named = sorted(set(self.targets) - {_ALL, "all"})
        is_all = self.all_linear or len(named) < len(set(self.targets))
        if is_all and named:
            named += _linear_layers(model)
        config = LoraConfig(
            r=self.rank,
            target_modules=named or (_ALL if is_all else None),
            exclude_modules=self.excluded,
            modules_to_save=self.whole or None,
            use_dora=self.dora,
        )
        try:
            with torch.device("meta"):
                return get_peft_model(model, config)
        except ValueError as cause:
            raise StepwellError(
                f"the config's LoRA does not fit --model: {cause} To count adapters on every "
                "linear layer, give --lora-rank"
            ) from cause


def find_lora(
    path: Path, dialect: str, section: str | None, overrides: list[str]
) -> tuple[Lora | None, list[str]]:
    """The LoRA to count, if any, and notes on what the count leaves out."""
    config = _read(path)
    if dialect.startswith("verl"):  # the actor's model is beside the actor; a critic has its own
        is_critic = (section or "").startswith("critic")
        config = config.get("critic" if is_critic else "actor_rollout_ref", config)
    elif section:
        for key in section.split("."):
            config = config[key]
    for key, _, value in (override.partition("=") for override in overrides):
        config[key.strip()] = value.strip()
    config = {key: value for key, value in config.items() if value is not None}

    if (settings := _settings(config, dialect)) is None:
        return _not_counted(_signs(config))
    settings = {key: value for key, value in settings.items() if value is not None}
    if unread := [key for key, value in settings.items() if value and _UNREAD.fullmatch(key)]:
        return _not_counted(unread)
    try:
        lora = Lora.model_validate(settings)
    except ValidationError as error:
        return _not_counted([f"{each['loc'][0]}: {each['msg']}" for each in error.errors()])
    is_quantised = config.get("adapter") == "qlora" or any(map(config.get, _QUANTISED))
    return lora, ["the quantised base is counted at --dtype, so it will take less"] * is_quantised


def _settings(config: Config, dialect: str) -> Config | None:
    """The keys that describe the LoRA, over the framework's defaults. None if it is not on."""
    usual: Config = {"r": 8, "target_modules": _ALL}
    is_llama_factory = "finetuning_type" in config or {"stage", "template"} <= config.keys()
    if dialect == "ms-swift":
        is_on = config.get("train_type", config.get("tuner_type", "lora")) == "lora"
        return usual | config if is_on else None
    if dialect == "transformers" and is_llama_factory:
        return usual | config if config.get("finetuning_type", "lora") == "lora" else None
    match config:
        case {"adapter": "lora" | "qlora"}:
            return config
        case {"use_peft": True}:
            return {"r": 16} | config
        case {"peft_config": {"name": "lora"}}:
            return {**usual, **config["peft_config"]}
        case {"model": {"lora_rank": int(rank)}} if rank and dialect == "verl-fsdp":
            return {**usual, **config["model"]}
    return None


def _signs(config: Config) -> list[str]:
    """The settings that ask for an adapter, or a frozen part, in a form that is not read."""
    signs = {key: value for key, value in _flattened(config) if value and _SIGN.search(key)}
    is_off = "full" in signs.values() or config.get("use_peft") is False
    return [] if is_off else [f"{key}: {value}" for key, value in signs.items()]


def _flattened(config: Config, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _not_counted(reasons: list[str]) -> tuple[None, list[str]]:
    note = (
        f"the config's LoRA or frozen layers are not counted ({listing(reasons)}), so the groups "
        "and the memory are those of training the whole model; for an estimate, give --lora-rank"
    )
    return None, [note] if reasons else []


def _linear_layers(model: PreTrainedModel) -> Iterator[str]:
    """What PEFT means by "all-linear", which it cannot combine with other names."""
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head:
            yield name


def _read(path: Path) -> Config:
    """`load_recipe` has already checked the file."""
    text, parsers = read_text(path, StepwellError), {".json": json.loads, ".toml": tomllib.loads}
    config: Config = parsers.get(path.suffix.lower(), yaml.safe_load)(text)
    return config
