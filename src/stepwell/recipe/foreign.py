"""Building another library's optimizer class."""

import inspect
from importlib import import_module
from typing import Any

import torch

from stepwell.errors import RecipeError, suggestion
from stepwell.recipe.catalogue import look_up, package_of
from stepwell.recipe.optimizers import ForeignConfig
from stepwell.runtime.optimizer import Optimizer


def build_foreign(config: ForeignConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind, options = _imported(config.name), config.options()
    if config.master_bits is not None and issubclass(kind, Optimizer):
        options["master_bits"] = config.master_bits
    elif config.master_bits == 24:
        raise RecipeError(
            f"optimizer.master_bits is 24, but {config.name} can only have whole fp32 copies; "
            "make it 32, or use one of stepwell's optimizers"
        )
    if options.get("shard_state") and not issubclass(kind, Optimizer):
        raise RecipeError(
            f"optimizer.shard_state cannot divide the state of {config.name}; use one of "
            "stepwell's optimizers, or give the Stepper torch's ZeroRedundancyOptimizer around it"
        )
    signature = inspect.signature(kind).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in signature.values()):
        own = {"params", "param_names", "lr_scale", "scheduled_decay", "weight_decay"}
        for key in {*options, *(key for group in groups for key in group.keys() - own)}:
            if key not in signature and not (key == "weight_decay" and not options.pop(key)):
                hint = suggestion(key, list(signature)[1:])
                raise RecipeError(f"optimizer.{key} is no option of {config.name}; {hint}")
    # optimi would pick Triton kernels for CPU tensors wherever Triton is installed.
    if "triton" in signature and all(p.is_cpu for group in groups for p in group["params"]):
        options.setdefault("triton", False)
    for group in groups if config.name.startswith("optimi.") else ():
        if "betas" in group:  # its groups spell them apart
            group["beta1"], group["beta2"] = group.pop("betas")
    try:
        return kind(groups, **{key: _dtype(value) for key, value in options.items()})
    except (TypeError, ValueError, RuntimeError, AssertionError, LookupError) as cause:
        raise RecipeError(f"{config.name} refuses the recipe's options: {cause}") from cause


def _imported(path: str) -> type[torch.optim.Optimizer]:
    module_name, _, name = path.rpartition(".")
    try:
        module = import_module(module_name)
    except ImportError as cause:
        native = look_up(path).instead
        other = f", or use stepwell's own with optimizer: {native}" if native else ""
        raise RecipeError(
            f"the optimizer {path} cannot be imported ({cause}); run: pip install "
            f"{package_of(module_name)}{other}"
        ) from cause
    try:
        kind = getattr(module, name)
    except AttributeError:
        names = {each.lower(): each for each in dir(module) if each.lstrip("_")[:1].isupper()}
        hint = f"did you mean {names[name.lower()]!r}?" if name.lower() in names else None
        raise RecipeError(
            f"{module_name} has no {name}; {hint or suggestion(name, names.values())}"
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise RecipeError(f"{path} is not a subclass of torch.optim.Optimizer; name one that is")
    return kind


def _dtype(value: object) -> Any:
    """A file can only name a dtype, as in "torch.bfloat16"."""
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.float16
    return next((dtype for dtype in dtypes if value == str(dtype)), value)
