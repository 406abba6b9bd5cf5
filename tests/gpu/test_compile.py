"""Each kernel compiles for real cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

pytestmark = pytest.mark.cross_compile

# Threads, and the 16-byte loads and stores of each if every byte of its elements moves in them.
WIDE_ACCESSES = {
    "stepwell_stored AdamW torch.float32 32/32": (256, 8 * 16 // 16, 8 * 12 // 16),
    "stepwell_stored AdamW torch.bfloat16 32/32": (256, 8 * 14 // 16, 8 * 12 // 16),
    "stepwell_measure AdamW torch.float32 32/32": (128, 64 * 4 // 16, 0),
    "stepwell_measure AdamW torch.bfloat16 32/32": (128, 64 * 2 // 16, 0),
}


@pytest.mark.parametrize(
    ("targets", "extent"),
    [
        (["sm_90", "gfx942"], "some"),
        pytest.param(["sm_80", "gfx942"], "all", marks=pytest.mark.slow),  # make ptx has sm_90
        pytest.param(["gfx1100"], "some", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_kernels_compile_with_wide_loads_and_stores(targets, extent, tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    env["TRITON_CACHE_DIR"] = str(tmp_path)
    folders = [*map(str, Path(__file__).parents[1:3]), *filter(None, [env.get("PYTHONPATH")])]
    env["PYTHONPATH"] = os.pathsep.join(folders)
    command = [sys.executable, str(Path(__file__).with_name("compile_all.py"))]
    processes = [
        subprocess.Popen([*command, target, extent], env=env, stdout=subprocess.PIPE, text=True)
        for target in targets
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(targets)
    for output in outputs:
        reports = {report["name"]: report for report in map(json.loads, output.splitlines())}
        assert len(reports) > 12
        for report in map(json.loads, output.splitlines()):
            assert report["bytes"]
            assert not report["long divisions"]
        for name, (threads, loads, stores) in WIDE_ACCESSES.items():
            report = reports[name]
            assert report["threads"] == threads
            assert report["loads"] >= loads, report  # AMD's tables are read in wide loads too
            assert report["stores"] >= stores, report


@pytest.mark.slow
def test_low_bit_adamw_takes_at_most_80_instructions_an_element():
    printed = python(
        """
        import sys
        sys.path.append(sys.argv[1])
        from benchmarks.instructions import PRECISIONS, branch, update_pass
        for name in "bf16, 8/24", "bf16, 4/16":
            print(branch(update_pass(*PRECISIONS[name]), 4096, masked=False)[0])
        """,
        Path(__file__).parents[2],
        env={"TRITON_INTERPRET": "0"},
    )
    assert max(map(float, printed.split())) <= 80
