"""Each kernel compiles for real cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cross_compile

# 16-byte accesses for a thread's 8 elements (32 when measuring), if every byte moves in them.
WIDE_ACCESSES = {
    "AdamW torch.float32 32/32": (8 * 16 // 16, 8 * 12 // 16),
    "AdamW torch.bfloat16 32/32": (8 * 14 // 16, 8 * 12 // 16),
    "measure torch.float32": (32 * 4 // 16, 0),
    "measure torch.bfloat16": (32 * 2 // 16, 0),
}


@pytest.mark.parametrize("extent", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_kernels_compile_for_sm_80_and_sm_90_with_wide_loads_and_stores(extent, tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    env["TRITON_CACHE_DIR"] = str(tmp_path)
    folders = [*map(str, Path(__file__).parents[1:3]), *filter(None, [env.get("PYTHONPATH")])]
    env["PYTHONPATH"] = os.pathsep.join(folders)
    command = [sys.executable, str(Path(__file__).with_name("compile_all.py"))]
    processes = [
        subprocess.Popen([*command, arch, extent], env=env, stdout=subprocess.PIPE, text=True)
        for arch in ("80", "90")
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        reports = list(map(json.loads, output.splitlines()))
        assert len(reports) > 12
        assert all(report["bytes"] for report in reports)
        assert not any(report["long divisions"] for report in reports)
        accesses = {report["name"]: (report["loads"], report["stores"]) for report in reports}
        assert {name: accesses[name] for name in WIDE_ACCESSES} == WIDE_ACCESSES
