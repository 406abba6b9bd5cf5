"""Tests and benchmarks this tree on a GPU, on a machine that may have no network.

`pack` fetches everything that is needed besides torch and Triton. `run` uses that pack if there is
one, and otherwise whatever is installed. Both need only the standard library.
"""

import argparse
import lzma
import os
import platform
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKS = ROOT / ".gpu-pack"
TEST_TOOLS = ["pytest>=9", "pytest-xdist", "hypothesis"]
MATRIX = "test_it_agrees_skips_and_resumes or test_no_rules_kernels_fail"
GRACE = 20
"""The seconds that a stage gets to print its summary once it has been interrupted."""


def archive_for(version, machine):
    return PACKS / f"python{version}-{machine}.tar.xz"


def pack(version, machine):
    """As one archive, since wheels are compressed less well and llvmlite's is large."""
    if not re.fullmatch(r"3\.\d+", version):
        sys.exit(f"{version!r} is no Python version; give the other machine's, such as 3.12")
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [each for each in needs if not re.match(r"torch\b", each)]
    tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 29))]
    with tempfile.TemporaryDirectory() as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        install += ["--target", folder, "--only-binary=:all:", "--python-version", version]
        install += [f"--platform={tag}_{machine}" for tag in tags]
        if subprocess.run([*install, *needs, *TEST_TOOLS]).returncode:
            sys.exit(f"pip could not fetch the wheels for Python {version} on {machine}")
        PACKS.mkdir(exist_ok=True)
        filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 5}]
        with (
            lzma.open(draft := PACKS / "draft", "wb", filters=filters) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            archive.add(folder, ".", filter=lambda each: None if "/tests/" in each.name else each)
    path = draft.replace(archive_for(version, machine))
    print(f"{path.relative_to(ROOT)}: {path.stat().st_size / 2**20:.0f} MiB")


def unpack(folder):
    path = archive_for("{}.{}".format(*sys.version_info), platform.machine())
    if path.exists():
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    elif others := [each.name for each in PACKS.glob("*.tar.xz")]:
        sys.exit(f"this Python needs {path.name}, but {PACKS} has {others}; pack for this one")


def stages(rehearsal):
    """The most telling first. Each has a share of the time, and a command."""
    pytest = ["-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"]
    # Compiling takes most of the time. Each worker also holds a context on the card.
    workers = min(8, len(os.sched_getaffinity(0)))
    spread = [*pytest, "-p", "xdist.plugin", f"--numprocesses={workers}"]
    kernels = [*spread, "tests/gpu/test_triton.py", "-m", "not slow", "-k"]
    benchmark = ["-m", "benchmarks.gpu", *(["--smoke", "--rounds=2"] if rehearsal else [])]
    return {
        "kernels": (3, [*kernels, f"not ({MATRIX})"]),
        "streams, graphs and waits": (
            3,
            [*spread, "tests/gpu/test_hardware.py", "tests/gpu/test_cards.py"],
        ),
        "benchmark": (2, benchmark),
        "checkpoints and ranks": (3, [*pytest, "tests/gpu/test_product.py"]),
        "every rule and precision": (2, [*kernels, MATRIX]),
    }


def outcome_of(arguments, seconds, env):
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            for signum in signal.SIGINT, signal.SIGKILL:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signum)  # workers and ranks too
                    process.wait(GRACE)


def run(minutes, rehearsal):
    end, outcomes = time.monotonic() + 60 * minutes, {}
    with tempfile.TemporaryDirectory() as folder:
        unpack(folder)
        paths = filter(None, [str(ROOT / "src"), folder, os.environ.get("PYTHONPATH")])
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        env |= {"TRITON_INTERPRET": str(int(rehearsal)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env |= {"OMP_NUM_THREADS": "1", **({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})}
        check = f"import torch, triton; exit(not ({rehearsal} or torch.cuda.is_available()))"
        if subprocess.run([sys.executable, "-c", check], env=env).returncode:
            sys.exit(f"{sys.executable} needs Triton, and a torch that sees a GPU; or --rehearse")
        plan = stages(rehearsal)
        for index, (name, (share, arguments)) in enumerate(plan.items()):
            print(f"\n=== {name}", flush=True)
            # A stage may take twice its share of what is left, so that a hang costs only that.
            shares = sum(each for each, _ in list(plan.values())[index:])
            start = time.monotonic()
            seconds = (end - GRACE - start) * min(1, 2 * share / shares)
            outcome = outcome_of(arguments, seconds, env) if seconds > 0 else "OUT OF TIME"
            outcomes[name] = outcome, time.monotonic() - start
    print(*(f"\n{name}: {what} ({took:.0f} s)" for name, (what, took) in outcomes.items()), sep="")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packing, running = commands.add_parser("pack"), commands.add_parser("run")
    packing.add_argument("version", help="the other machine's Python, such as 3.12")
    packing.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    running.add_argument("--minutes", type=float, default=9.5, help="the most that it may take")
    running.add_argument("--rehearse", action="store_true", help="under Triton's interpreter")
    options = parser.parse_args()
    if options.command == "pack":
        pack(options.version, options.machine)
    else:
        run(options.minutes, options.rehearse)


if __name__ == "__main__":
    main()
