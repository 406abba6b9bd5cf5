"""The PTX executor finds the faults that it is there for."""

import numpy as np
import pytest
from ptx.machine import PTXError, run
from ptx.parser import parse

HEADING = """.visible .entry k(.param .u64 k_param_0) {
    ld.param.b64 %rd1, [k_param_0]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 8, %rd1;"""


def executed(body, offset=0):
    memory = np.zeros(40, np.int64)
    run(parse(f"{HEADING} {body} ret; }}"), 0, 32, [memory.ctypes.data + offset])
    return memory[:32].tolist()


def test_threads_branch_apart_and_meet_again():
    body = """setp.lt.u32 %p1, %r1, 5; @%p1 bra $FEW; neg.s32 %r1, %r1;
        $FEW: bar.sync 0; shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;
        cvt.s64.s32 %rd3, %r2; st.global.b64 [%rd2 + 0], %rd3;"""
    assert executed(body) == [(i ^ 1) * (1 if i ^ 1 < 5 else -1) for i in range(32)]


@pytest.mark.parametrize(
    ("body", "offset", "message"),
    [
        ("st.global.v2.b32 [%rd2], {%r1, %r1};", 4, "misaligned access of 8 bytes"),
        ("popc.b32 %r2, %r1;", 0, "unknown instruction: popc"),
        ("add.sat.s32 %r2, %r1, %r1;", 0, "unknown instruction: add.sat"),
        ("setp.eq.u32 %p1, %r1, 3; @%p1 ret; bar.sync 0;", 0, "never reach bar"),
    ],
)
def test_a_fault_is_an_error(body, offset, message):
    with pytest.raises(PTXError, match=message):
        executed(body, offset)
