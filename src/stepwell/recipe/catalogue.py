"""What each optimizer name stands for. No other library is imported here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from stepwell.errors import suggestion
from stepwell.runtime.options import options_of
from stepwell.runtime.registry import REGISTRY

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
        return self.target in REGISTRY


def _native(name: str) -> Known:
    """A rule with a pair of betas takes a trainer's, and then its eps too if the rule has one."""
    options = options_of(REGISTRY[name].kind.rule)
    has_betas = "betas" in options and len(get_args(options["betas"].hint)) == 2
    return Known(name, shares=_ADAMS.intersection(options) if has_betas else frozenset())


def _native_names() -> dict[str, Known]:
    names = {}
    for name, (_, aliases) in REGISTRY.items():
        known = _native(name)
        low_bits = {f"{name}_{bits}bit": {"state_bits": bits} for bits in (8, 4)}
        for alias, presets in {name: {}, **low_bits, **aliases}.items():
            names[alias] = replace(known, presets=presets)
    return names


def _bnb(name: str, instead: str | None, **presets: Any) -> Known:
    shares = _ADAMS if "Adam" in name else frozenset({"betas" if "Lion" in name else "eps"})
    return Known(f"bitsandbytes.optim.{name}", presets, shares, instead)


_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
_LION = {"betas": (0.9, 0.99), "weight_decay": 0.0}
_OPTIMI = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 1e-2}
_ADAMW_8, _LION_8 = "{name: adamw, state_bits: 8}", "{name: lion, state_bits: 8}"

_FOREIGN: dict[str, Known] = {
    "adamw_bnb_8bit": _bnb("AdamW8bit", _ADAMW_8, **_ADAMW),
    "bnb_adamw8bit": _bnb("AdamW8bit", _ADAMW_8, **_ADAMW),
    "bnb_lion8bit": _bnb("Lion8bit", _LION_8, **_LION),
    "paged_adamw_8bit": _bnb("PagedAdamW8bit", _ADAMW_8, **_ADAMW),
    "paged_adamw_32bit": _bnb("PagedAdamW32bit", "{name: adamw}", **_ADAMW),
    "paged_lion_8bit": _bnb("PagedLion8bit", _LION_8, **_LION),
    "paged_lion_32bit": _bnb("PagedLion32bit", "{name: lion}", **_LION),
    "paged_ademamix_8bit": _bnb("PagedAdEMAMix8bit", "{name: ademamix, state_bits: 8}"),
    "paged_ademamix_32bit": _bnb("PagedAdEMAMix32bit", "{name: ademamix}"),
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
    "adagrad": Known("torch.optim.Adagrad", shares=frozenset()),
    "rmsprop": Known("torch.optim.RMSprop", shares=frozenset()),
}

_PACKAGES = {
    "optimi": "torch-optimi",
    "came_pytorch": "came-pytorch",
    "apollo_torch": "apollo-torch",
}


def look_up(name: str) -> Known:
    """What the optimizer `name` stands for. A `ValueError`'s text follows the key's name."""
    name = name.strip()
    module, _, last = name.rpartition(".")
    word = last.lower().replace("-", "_")
    names = _FOREIGN | _native_names()
    if not module:
        if word not in names:
            raise ValueError(
                f"has the unknown name {name!r}; {suggestion(word, names)} Any other class goes "
                "by its path, as in torch.optim.NAdam"
            )
        return names[word]
    if module == "stepwell":
        ours = (each for each, (kind, _) in REGISTRY.items() if kind.__name__.lower() == word)
        return names[own] if (own := next(ours, None)) else look_up(last)
    if module == "torch.optim" and word in ("adamw", "adam", "sgd", "muon"):
        return names[word]
    if not (name.isascii() and all(part.isidentifier() for part in name.split("."))):
        raise ValueError(f"has the name {name!r}, which is no class's path; write module.Class")
    listed = next((known for known in _FOREIGN.values() if known.target == name), None)
    return listed or Known(name, {}, _ADAMS if "adam" in word else frozenset(), _nearest(word))


def package_of(module: str) -> str:
    """What pip calls the package that holds `module`."""
    top = module.partition(".")[0]
    return _PACKAGES.get(top, top)


def _nearest(word: str) -> str | None:
    for name in sorted(REGISTRY, key=len, reverse=True):
        if name in word:
            bits = "".join(f", state_bits: {bits}" for bits in (8, 4) if f"{bits}bit" in word)
            return f"{{name: {name}{bits}}}"
    return None
