"""Running a script on several ranks over gloo, on the loopback interface.

A launch is slow, so a script runs many scenarios, and reports each to a test of its own.
"""

import json
import os
import socket
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

HERE = Path(__file__).parent
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(size, *arguments, cwd, env=None, check=True):
    """Gives each rank's exit code and output."""
    shared = {**os.environ, **ENVIRONMENT, "MASTER_PORT": str(free_port()), **(env or {})}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "LOCAL_SIZE": str(size)}
    logs = [Path(cwd) / f"rank{rank}.log" for rank in range(size)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.open("w") as file:
                command = [sys.executable, *map(str, arguments)]
                processes.append(
                    subprocess.Popen(command, cwd=cwd, env=own, stdout=file, stderr=file)
                )
        codes = [process.wait(1500) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outputs = [log.read_text() for log in logs]
    assert not (check and any(codes)), "\n".join(output[-3000:] for output in outputs)
    return list(zip(codes, outputs, strict=True))


def outcomes(size, script, folder, *arguments):
    """Each scenario's traceback, or None."""
    launch(size, HERE / "engines" / script, *arguments, cwd=folder)
    reports = [json.loads((folder / f"outcomes{rank}.json").read_text()) for rank in range(size)]
    return {name: next(filter(None, (r[name] for r in reports)), None) for name in reports[0]}


def assert_all_pass(results, subtests):
    assert results
    for name, problem in results.items():
        with subtests.test(name):
            assert problem is None, problem


def run_scenarios(scenarios, group=None):
    """In a rank. A scenario that fails on only some ranks shows as the others' timeout."""
    from stepwell import StepwellWarning

    warnings.simplefilter("error", StepwellWarning)
    results = {}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario()
        except (Exception, pytest.fail.Exception):  # noqa: BLE001
            results[name] = traceback.format_exc()
            print(name, results[name], flush=True)
    Path(f"outcomes{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier(group)
    os._exit(0)  # gloo's threads now and then abort an orderly exit


def scenario(*cases, ranks=2):
    """Marks a function for `on_arrangements.py`, to run once with each case as its arguments."""

    def mark(function):
        function.cases = [each if isinstance(each, tuple) else (each,) for each in cases] or [()]
        function.ranks = ranks
        return function

    return mark


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
