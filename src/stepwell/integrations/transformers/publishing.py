"""`save_model` and pushes to the Hub: whole weights, a private repository, and no secrets."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from torch.distributed.fsdp import StateDictType

from stepwell.checkpoint.host import (
    Address,
    Location,
    NativeRun,
    check_private,
    download,
    is_reserved,
    is_url,
    locate,
    upload,
)
from stepwell.distributed.ranks import Ranks
from stepwell.integrations.transformers.files import hide_secrets
from stepwell.integrations.transformers.updates import Updates
from stepwell.optim.schedule_free import ScheduleFreeAdamW


class Publishing(Updates):
    _storage_options: Mapping[str, Any] | None
    _remote: Location | None
    """The bucket that was given as `output_dir`."""
    _pushed: Path | None = None
    """The whole checkpoint, while an override is shown only the model's part of it."""

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """The repository is private unless `hub_private_repo` is False."""
        if self.args.hub_private_repo is None:
            self.args.hub_private_repo = True
        super().init_hf_repo(*args, **kwargs)
        private = self.args.hub_private_repo if kwargs.get("private") is None else kwargs["private"]
        if private and self.is_world_process_zero():
            api = HfApi(token=kwargs.get("token") or self.args.hub_token)
            check_private(api, str(self.hub_model_id), "hub_private_repo=False")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the whole model to a folder or a URL, however the model is sharded."""
        self._hide_secrets()
        target = self._remote if output_dir is None else self._locate(output_dir)
        with self._result():
            if target is None or not is_url(target) or (_internal_call and output_dir is None):
                return super().save_model(output_dir, _internal_call)
            with tempfile.TemporaryDirectory() as folder, closing(Ranks()) as ranks:
                super().save_model(folder, _internal_call)
                ranks.first(lambda: upload(Path(folder), target))

    @contextmanager
    def _result(self) -> Iterator[None]:
        """The model's state dict is whole, and a schedule-free run's is its average."""
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        if plugin is not None:  # for any other type, the stock method writes nothing
            kind, plugin.state_dict_type = plugin.state_dict_type, StateDictType.FULL_STATE_DICT
        free = self._guarded if isinstance(self._guarded, ScheduleFreeAdamW) else None
        if free is not None and (was_training := free.param_groups[0]["train_mode"]):
            free.eval()
        try:
            yield
        finally:
            if plugin is not None:
                plugin.state_dict_type = kind
            if free is not None and was_training:
                free.train()

    def _push(self, folder: Location) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        copies = Path(self.args.output_dir or "") / "_pushed"  # "_" keeps it out of the upload
        if is_url(folder):
            self._finish_current_push()
            shutil.rmtree(copies, ignore_errors=True)
        self._pushed = shown = download(NativeRun.at(folder), copies / folder.name)
        if self._overrides("_push_from_checkpoint"):  # it may take all that it finds for the model
            shutil.rmtree(shown := copies / "model" / folder.name, ignore_errors=True)
            shown.mkdir(parents=True)
            for path in self._pushed.iterdir():
                if not is_reserved(path.name):
                    (shown / path.name).symlink_to(path.absolute())
        self._push_from_checkpoint(str(shown))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        pushed, self._pushed = self._pushed, None
        super()._push_from_checkpoint(str(pushed or checkpoint_folder))

    def _hide_secrets(self) -> None:
        hide_secrets(vars(self.args))

    def _locate(self, address: Address) -> Location:
        return locate(address, self._storage_options)
