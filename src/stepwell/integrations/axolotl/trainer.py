"""What lets stepwell's `TrainerMixin` work under axolotl's own classes."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from axolotl.core.builders.base import TrainerBuilderBase
from axolotl.core.trainers import AxolotlPRMTrainer, AxolotlRewardTrainer, AxolotlTrainer, mixins
from axolotl.utils.dict import DictDefault
from torch import Tensor

from stepwell.integrations.axolotl.recipe import recipe_of
from stepwell.integrations.axolotl.settings import settings_of
from stepwell.integrations.sections import read_sections
from stepwell.integrations.transformers import TrainerMixin
from stepwell.loading import load_recipe

_TOKENS = "tokens"


class AxolotlMixin(TrainerMixin):
    def __init__(self, *models: Any, cfg: DictDefault, args: Any, **kwargs: Any) -> None:
        settings = settings_of(cfg)
        recipe = recipe_of(cfg, args, read_sections(settings.recipe))
        if "schedule" in recipe:  # given any of these, axolotl would build its own
            args.alternate_lr_scheduler_type = None
            args.cosine_min_lr_ratio = args.lr_quadratic_warmup = None
        else:  # the peak of the one that it builds
            args.learning_rate = load_recipe(recipe).optimizer.lr
        if isinstance(self, AxolotlRewardTrainer | AxolotlPRMTrainer):
            kwargs.pop("dataset_tags", None)  # axolotl withholds it from those very classes only
        self._auto_resumes = cfg.auto_resume_from_checkpoints and not cfg.resume_from_checkpoint
        kwargs |= settings.model_dump() | {"recipe": recipe}
        super().__init__(*models, args=args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """axolotl's own choice is the folder with the highest number, whole or not."""
        source = self._auto_resumes or resume_from_checkpoint
        return super().train(source, *args, restart=[_TOKENS], **kwargs)

    def extra_state(self) -> dict[str, Any]:
        counts = {_TOKENS: _TokenCounts(self)} if isinstance(self, AxolotlTrainer) else {}
        return super().extra_state() | counts

    def _overrides(self, *methods: str, but: tuple[str, ...] = ()) -> bool:
        """axolotl's `_save` writes nothing that a checkpoint lacks, and would gather the model."""
        return super()._overrides(*methods, but=(*but, "axolotl"))


class _TokenCounts:
    """The totals that axolotl logs."""

    def __init__(self, trainer: AxolotlTrainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Tensor]:
        self._trainer._sync_token_counts()
        state = self._trainer.state  # which gets the attribute with the first batch
        return dict(state.tokens) if hasattr(state, "tokens") else {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._trainer.state.tokens = dict(state)


@cache
def use_mixin() -> None:
    """From now on, every trainer that axolotl builds in this process has `AxolotlMixin`.

    A plugin's `get_trainer_cls` cannot do that. It replaces axolotl's choice of a class, and under
    `rl` its class is given no model.
    """
    TrainerBuilderBase.hook_pre_create_trainer = _with_mixin
    # These do by themselves what stepwell's methods behind them would.
    del AxolotlTrainer._save_checkpoint
    del mixins.OptimizerMixin.create_optimizer
    del mixins.RngLoaderMixin._load_rng_state
    del mixins.DistributedParallelMixin._clip_grad_norm
    del mixins.DistributedParallelMixin._get_grad_norm


def _with_mixin(
    builder: TrainerBuilderBase, arguments: dict[str, Any], chosen: type
) -> tuple[dict[str, Any], type]:
    arguments.pop("optimizer_cls_and_kwargs", None)  # the recipe names the optimizer
    return arguments | {"cfg": builder.cfg}, type(chosen.__name__, (AxolotlMixin, chosen), {})
