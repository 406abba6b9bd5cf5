"""Uploading committed checkpoints to the Hugging Face Hub, while training goes on."""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, BinaryIO, Literal, get_args

from stepwell.checkpoint.export.model import for_evaluation, holds_training_point, read_model
from stepwell.checkpoint.layouts.base import MAX_SHARD_SIZE, is_model_file
from stepwell.checkpoint.native import NativeRun
from stepwell.checkpoint.policy import check_count
from stepwell.checkpoint.stores.paths import Location, name_within
from stepwell.checkpoint.stores.urls import store_at
from stepwell.errors import CheckpointError, suggestion, warn
from stepwell.threads import finished

if TYPE_CHECKING:
    from huggingface_hub import HfApi

Strategy = Literal["end", "every_save", "checkpoint", "all_checkpoints"]
_WHOLE = re.compile(
    r"(diffusion_)?(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_ADAPTER = re.compile(
    r"(adapter_model|pytorch_lora_weights)\.(safetensors|bin)|adapter_config\.json"
)


@dataclass(frozen=True)
class Hub:
    """A repository on the Hugging Face Hub, to which `Checkpoints` uploads while training goes on.

    A failed upload is a warning while the run goes on. If the last one fails, closing raises.

    Args:
        repo_id: The repository, such as "me/model". It is created if need be.
        revision: The branch to commit to.
        strategy: As transformers' `hub_strategy`. "end" uploads the model's files when the run
            ends, and "every_save" after each save, or the newest if uploads lag. "checkpoint" also
            uploads the whole checkpoint to `last-checkpoint/`, and "all_checkpoints" each one to a
            folder of its own.
        private: Whether the repository must be private. False allows a public one, and makes one.
        token: The access token. By default, the one that huggingface_hub finds.
        endpoint: The address of another Hub than huggingface_hub's default.
        attempts: How often an upload is tried.
        backoff: The seconds to wait before the second attempt. Each later wait is twice as long.
    """

    repo_id: str
    revision: str = "main"
    strategy: Strategy = "every_save"
    private: bool = True
    token: str | None = field(default=None, repr=False)
    endpoint: str | None = None
    attempts: int = 4
    backoff: float = 2.0

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            hint = suggestion(str(self.strategy), get_args(Strategy))
            raise CheckpointError(f"the Hub strategy {self.strategy!r} is unknown; {hint}")
        check_count("attempts", self.attempts)
        if find_spec("huggingface_hub") is None:
            raise CheckpointError(
                "uploading needs huggingface_hub; run: pip install huggingface_hub"
            )
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        try:
            validate_repo_id(self.repo_id)
        except ValueError as cause:
            raise CheckpointError(f"{self.repo_id!r} cannot name a repository: {cause}") from cause


class Uploads:
    """One at a time, in order. A failure is a warning, issued from the training thread."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self._executor = ThreadPoolExecutor(1, "stepwell-upload")
        self._queue: list[tuple[int, Future[None]]] = []
        self._uploaded: int | None = None

    @property
    def busy(self) -> set[int]:
        """The steps that must stay on disk."""
        return {step for step, upload in list(self._queue) if not upload.done()}

    def add(self, step: int, folder: Location) -> None:
        """It takes the place of any that has not begun, unless all checkpoints are wanted."""
        for _, waiting in list(self._queue) if self.hub.strategy != "all_checkpoints" else ():
            waiting.cancel()
        self._uploaded = None
        with suppress(RuntimeError):  # the interpreter is ending, and starts no more threads
            return self._queue.append((step, self._executor.submit(self._upload, step, folder)))
        return self._upload(step, folder)

    def report(self, *, leave: float) -> None:
        """Warn of those that have failed, and wait until no more than `leave` are left."""
        while self._queue and (len(self.busy) > leave or self._queue[0][1].done()):
            step, upload = self._queue[0]
            error = None if upload.cancelled() else finished(upload).exception()
            del self._queue[0]
            if error is not None:
                warn(self._failure(step, error))

    def finish(self, step: int, folder: Location) -> None:
        """Upload the run's last checkpoint, unless that is done. This raises if it cannot."""
        self.report(leave=0)
        try:
            if self._uploaded != step:
                self._upload(step, folder)
        except Exception as error:
            raise CheckpointError(
                f"{self._failure(step, error)}. Run the script again, or export it and upload that"
            ) from error

    def _failure(self, step: int, error: BaseException) -> str:
        reason = str(error).strip().partition("\n")[0]
        return f"checkpoint-{step} is saved, but not uploaded to {self.hub.repo_id}: {reason}"

    def _upload(self, step: int, folder: Location) -> None:
        if "model" in (saved := NativeRun.at(folder)).entries:
            saved.check_placeholders()
        for attempt in range(self.hub.attempts):
            try:
                with TemporaryDirectory() as scratch:
                    self._commit(NativeRun.at(folder), Path(scratch))
                self._uploaded = step
                return
            except Exception:  # the client's errors have no one base
                if attempt == self.hub.attempts - 1:
                    raise
                time.sleep(self.hub.backoff * 2**attempt)

    def _commit(self, saved: NativeRun, scratch: Path) -> None:
        """One commit, so that the repository never holds a mix of two checkpoints."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
        from huggingface_hub.errors import HfHubHTTPError

        hub, names = self.hub, [name_within(path, saved.folder) for path in saved.files()]
        targets: dict[str, Path | BinaryIO] = {**_averaged(saved, scratch)}
        targets = targets or {name: _content(saved, name) for name in filter(is_model_file, names)}
        within = {"checkpoint": "last-checkpoint", "all_checkpoints": saved.path.name}
        if hub.strategy in within:
            targets |= {f"{within[hub.strategy]}/{name}": _content(saved, name) for name in names}
        api = HfApi(endpoint=hub.endpoint, token=hub.token)
        try:
            repo = api.create_repo(hub.repo_id, private=hub.private).repo_id
        except HfHubHTTPError:  # it exists, or the second call raises the cause
            repo = api.create_repo(hub.repo_id, private=hub.private, exist_ok=True).repo_id
            if hub.private:
                check_private(api, repo, "private=False")
        if hub.revision != "main":
            api.create_branch(repo, branch=hub.revision, exist_ok=True)
        # from_pretrained would prefer an older model.safetensors to new shards, or apply an older
        # adapter. A base may stay beside an adapter.
        outdated = [_ADAPTER] if any(map(_ADAPTER.fullmatch, targets)) else []
        outdated += [_WHOLE, _ADAPTER] if any(map(_WHOLE.fullmatch, targets)) else []
        outdated += [re.compile(f"{within[hub.strategy]}/.*")] if hub.strategy in within else []
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationDelete(name)
            for name in api.list_repo_files(repo, revision=hub.revision)
            if name not in targets and any(each.fullmatch(name) for each in outdated)
        ]
        operations += [CommitOperationAdd(*each) for each in targets.items()]
        message = f"Step {saved.step}"
        api.create_commit(repo, operations, commit_message=message, revision=hub.revision)


def check_private(api: "HfApi", repo: str, way_out: str) -> None:
    """Creating a repository that exists already leaves it as public as it was."""
    if not api.repo_info(repo).private:
        raise CheckpointError(
            f"the repository {repo} is public, so nothing is uploaded; make it private, or pass "
            f"{way_out} to publish the model"
        )


def _averaged(saved: NativeRun, scratch: Path) -> dict[str, Path]:
    """A schedule-free run's model, written anew. For any other, the saved files are the model."""
    if "model" not in saved.entries or not holds_training_point(saved, "model"):
        return {}
    files = for_evaluation(read_model(saved, "model")).files(None, MAX_SHARD_SIZE)
    for name, stream in files.items():
        store_at(scratch).write("", name, *stream)
    return {name: scratch / name for name in files}


def _content(saved: NativeRun, name: str) -> Path | BinaryIO:
    """The Hub's client uploads a local file fastest by its name."""
    if not (store := store_at(saved.path)).is_remote:
        return Path(str(saved.path), name)
    # It reads several files at once, and a reader serves one thread.
    return (NativeRun(store.snapshot(saved.manifest, lambda: True)).folder / name).open("rb", 2**20)
