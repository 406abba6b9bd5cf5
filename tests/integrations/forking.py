"""Ranks that are forked from one process, for a host that takes longer to import than to train."""

import gc
import multiprocessing
import os
import pkgutil
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from ranks import ENVIRONMENT, free_port


def launch(function, *arguments, cwd, size=2):
    """Call `function`, a "module:name", on each rank. Gives their exit codes and their output."""
    forkserver.set_forkserver_preload([__name__, function.partition(":")[0]])
    with mock.patch.dict(os.environ, ENVIRONMENT):
        forkserver.ensure_running()
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    ranks = [
        multiprocessing.get_context("forkserver").Process(
            target=_run, args=(function, arguments, cwd, shared | {"RANK": n, "LOCAL_RANK": n})
        )
        for n in range(size)
    ]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(900)
    finally:
        for rank in ranks:
            rank.kill()
    output = "\n".join(Path(cwd, f"rank{n}.log").read_text()[-6000:] for n in range(size))
    return [rank.exitcode for rank in ranks], output


def _run(function, arguments, cwd, variables):
    gc.freeze()  # both hosts collect often, which takes seconds with all that they import
    os.chdir(cwd)
    os.environ |= {name: str(value) for name, value in variables.items()}
    log = os.open(f"rank{variables['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    code = 0
    try:
        pkgutil.resolve_name(function)(*arguments)
    except SystemExit as ending:
        code = ending.code
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        code = 1
    os._exit(code)  # gloo's threads now and then abort an orderly exit
