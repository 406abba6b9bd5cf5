"""What each optimizer name stands for. Nothing is imported here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stepwell.errors import suggestion

_ADAMS = frozenset({"betas", "eps"})


@dataclass(frozen=True)
class Known:
    target: str
    """One of stepwell's names, or the dotted path of a class."""
    presets: Mapping[str, Any] = field(default_factory=dict)
    """What the name implies, or the class's own defaults."""
    shares: frozenset[str] = _ADAMS
    """Which of Adam's settings a trainer hands it."""
    instead: str | None = None
    """The nearest native `optimizer` section, for a class of another library."""

    @property
    def is_native(self) -> bool:
        return "." not in self.target


_NATIVE = {
    **{name: Known(name) for name in ("adamw", "adam", "stableadamw", "apollo")},
    **{name: Known(name, shares=frozenset()) for name in ("sgd", "came", "muon")},
    "lion": Known("lion", shares=frozenset({"betas"})),
}
_FAMILIES = {
    "adamw": ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_32bit", "fused_adamw"),
    "stableadamw": ("stable_adamw",),
    "lion": ("lion_32bit",),
    "came": ("came_pytorch",),
    "apollo": ("apollo_adamw",),
}


def _bnb(name: str, instead: str | None, **presets: Any) -> Known:
    shares = _ADAMS if "Adam" in name else frozenset({"betas" if "Lion" in name else "eps"})
    return Known(f"bitsandbytes.optim.{name}", presets, shares, instead)


_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
_LION = {"betas": (0.9, 0.99), "weight_decay": 0.0}
_OPTIMI = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 1e-2}
_ADAMW_8, _LION_8 = "{name: adamw, state_bits: 8}", "{name: lion, state_bits: 8}"

_NAMES: dict[str, Known] = {
    **_NATIVE,
    **{alias: _NATIVE[name] for name, aliases in _FAMILIES.items() for alias in aliases},
    **{
        f"{name}_{bits}bit": replace(_NATIVE[name], presets={"state_bits": bits})
        for name in ("adamw", "adam", "lion", "came")
        for bits in (8, 4)
    },
    "adamw_anyprecision": Known("adamw", {"state_bits": 16}),
    "apollo_mini": Known("apollo", {"rank": 1, "scale_type": "tensor", "scale": 128}),
    "adamw_bnb_8bit": _bnb("AdamW8bit", _ADAMW_8, **_ADAMW),
    "bnb_adamw8bit": _bnb("AdamW8bit", _ADAMW_8, **_ADAMW),
    "bnb_lion8bit": _bnb("Lion8bit", _LION_8, **_LION),
    "paged_adamw_8bit": _bnb("PagedAdamW8bit", _ADAMW_8, **_ADAMW),
    "paged_adamw_32bit": _bnb("PagedAdamW32bit", "{name: adamw}", **_ADAMW),
    "paged_lion_8bit": _bnb("PagedLion8bit", _LION_8, **_LION),
    "paged_lion_32bit": _bnb("PagedLion32bit", "{name: lion}", **_LION),
    "ademamix": _bnb("AdEMAMix", None),
    "ademamix_8bit": _bnb("AdEMAMix8bit", None),
    "paged_ademamix_8bit": _bnb("PagedAdEMAMix8bit", None),
    "paged_ademamix_32bit": _bnb("PagedAdEMAMix32bit", None),
    "rmsprop_bnb": _bnb("RMSprop", None),
    "rmsprop_bnb_8bit": _bnb("RMSprop8bit", None),
    "rmsprop_bnb_32bit": _bnb("RMSprop32bit", None),
    "optimi_adamw": Known("optimi.AdamW", _OPTIMI, instead="{name: adamw}"),
    "optimi_stableadamw": Known("optimi.StableAdamW", _OPTIMI, instead="{name: stableadamw}"),
    "adamw_torch_8bit": Known("torchao.optim.AdamW8bit", _ADAMW, instead=_ADAMW_8),
    "adamw_torch_4bit": Known(
        "torchao.optim.AdamW4bit", _ADAMW, instead="{name: adamw, state_bits: 4}"
    ),
    "ao_adamw_fp8": Known("torchao.optim.AdamWFp8", _ADAMW, instead=_ADAMW_8),
    "adamw_apex_fused": Known("apex.optimizers.FusedAdam", instead="{name: adamw}"),
    "adafactor": Known("transformers.optimization.Adafactor", {}, frozenset(), "{name: came}"),
    "adagrad": Known("torch.optim.Adagrad", shares=frozenset()),
    "rmsprop": Known("torch.optim.RMSprop", shares=frozenset()),
}

_PACKAGES = {
    "optimi": "torch-optimi",
    "came_pytorch": "came-pytorch",
    "apollo_torch": "apollo-torch",
}


def look_up(name: str) -> Known:
    """Raises `ValueError` with the end of a sentence about the key."""
    name = name.strip()
    module, _, last = name.rpartition(".")
    word = last.lower().replace("-", "_")
    if not module:
        if word not in _NAMES:
            raise ValueError(
                f"has the unknown name {name!r}; {suggestion(word, _NAMES)} Any other class goes "
                "by its path, as in torch.optim.NAdam"
            )
        return _NAMES[word]
    if module == "stepwell":
        return look_up(last)
    if module == "torch.optim" and word in ("adamw", "adam", "sgd", "muon"):
        return _NATIVE[word]
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"has the name {name!r}, which is no class's path; write module.Class")
    listed = next((known for known in _NAMES.values() if known.target == name), None)
    return listed or Known(name, {}, _ADAMS if "adam" in word else frozenset(), _nearest(word))


def package_of(module: str) -> str:
    """What pip calls the package that holds `module`."""
    top = module.partition(".")[0]
    return _PACKAGES.get(top, top)


def _nearest(word: str) -> str | None:
    for name in sorted(_NATIVE, key=len, reverse=True):
        if name in word:
            bits = "".join(f", state_bits: {bits}" for bits in (8, 4) if f"{bits}bit" in word)
            return f"{{name: {name}{bits}}}"
    return None
