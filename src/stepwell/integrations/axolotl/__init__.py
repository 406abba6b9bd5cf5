"""stepwell's optimizers and checkpoints in axolotl.

List `stepwell.integrations.axolotl.Plugin` under `plugins:` in the config.
"""

import transformers
from axolotl.integrations.base import BasePlugin
from axolotl.utils.dict import DictDefault

from stepwell.errors import TrainingError
from stepwell.integrations.axolotl.settings import Arguments, check_config
from stepwell.integrations.axolotl.trainer import AxolotlMixin, use_mixin

__all__ = ["Plugin"]


class Plugin(BasePlugin):  # type: ignore[misc]
    """Adds stepwell's `TrainerMixin` to whichever trainer axolotl or another plugin chooses."""

    def register(self, cfg: DictDefault) -> None:
        """Under FSDP2, axolotl refuses two of the names for what is now one 8-bit AdamW."""
        if cfg.get("optimizer") in ("adamw_8bit", "adamw_bnb_8bit"):
            cfg["optimizer"] = "adamw_torch_8bit"

    def get_input_args(self) -> str:
        return f"{Arguments.__module__}.{Arguments.__name__}"

    def pre_model_load(self, cfg: DictDefault) -> None:
        check_config(cfg)
        use_mixin()
        if cfg.fsdp_config:  # axolotl would merge the last checkpoint's shards, in torch's format
            cfg.fsdp_config.final_state_dict_type = "FULL_STATE_DICT"

    def post_trainer_create(self, cfg: DictDefault, trainer: transformers.Trainer) -> None:
        if not isinstance(trainer, AxolotlMixin):
            raise TrainingError(
                "this axolotl built its trainer without hook_pre_create_trainer, or another plugin "
                "has replaced that hook; use axolotl 0.21, without that plugin"
            )
