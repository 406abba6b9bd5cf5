"""Threads, processes, processors and memory."""

import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, parameters, python, run, snapshot

import stepwell
from stepwell.kernels.layout import pieces

SHAPES = [(600, 701), (3,), (140_001,)]


def trained(backend="numba", dtype=torch.bfloat16):
    optimizer = stepwell.AdamW(parameters(dtype, SHAPES), max_grad_norm=1.0, backend=backend)
    return snapshot(run(optimizer, range(3))), optimizer.last_step.grad_norm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_thread_count_changes_no_bit(backend, dtype):
    results = []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        results.append(trained(backend, dtype))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_optimizers_on_several_threads_do_not_disturb_each_other():
    results = []
    threads = [threading.Thread(target=lambda: results.append(trained())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same_bits(results, [trained()] * 3)


@given(sizes=st.lists(st.integers(0, 200), min_size=1, max_size=5), dtype=st.sampled_from(DTYPES))
def test_backends_agree_at_any_size(sizes, dtype):
    masters = []
    for backend in ("numba", "reference"):
        params = parameters(dtype, [(size,) for size in sizes])
        optimizer = run(stepwell.AdamW(params, max_grad_norm=1.0, backend=backend), range(2))
        masters.append([optimizer.master(param) for param in params])
    torch.testing.assert_close(*masters, rtol=3e-7, atol=1e-9)


@given(shape=st.lists(st.integers(1, 6), max_size=4), limit=st.integers(1, 50))
def test_pieces_are_small_and_cover_a_tensor_in_order(shape, limit):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    parts = [part.flatten() for (part,) in pieces([tensor], limit)]
    assert max(map(len, parts)) <= limit
    assert torch.equal(torch.cat(parts), tensor.flatten())


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_steps_on_threads_and_gets_the_same_bits():
    printed = python("""
        import os, signal, torch, xxhash, stepwell
        from support import parameters, run
        torch.set_num_threads(2)
        params = parameters(shapes=[(500_000,)])
        optimizer = run(stepwell.AdamW(params, max_grad_norm=1.0), [0])
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        signal.alarm(60)
        optimizer.step()
        print(xxhash.xxh3_64_hexdigest(params[0].detach().numpy()), flush=True)
        os._exit(0)
    """)
    child, parent = printed.split()
    assert child == parent


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs x86")
def test_older_processors_get_the_same_bits():
    code = """
        import stepwell, torch, xxhash
        from support import DTYPES, parameters, raw_bytes, run
        torch.backends.cpu.get_cpu_capability = lambda: {!r}  # the real one also changes randn
        params = [p for dtype in DTYPES for p in parameters(dtype)]
        packed = dict(params=parameters(torch.bfloat16, [(70, 100)]), state_bits=4, master_bits=24)
        optimizer = run(stepwell.AdamW([dict(params=params), packed], max_grad_norm=1.0), range(5))
        masters = map(optimizer.master, params + packed["params"])
        print(xxhash.xxh3_64_hexdigest(b"".join(map(raw_bytes, masters))))
    """
    assert len({python(code.format(name)) for name in ("AVX512", "AVX2", "DEFAULT")}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_needs_no_model_sized_temporary():
    printed = python(
        """
        import torch, stepwell
        from support import memory_bytes, reset_peak_memory
        for backend in ("numba", "reference"):
            for transposed in (False, True):
                param = torch.nn.Parameter(torch.ones(6000, 6000, dtype=torch.bfloat16))
                param.grad = torch.ones_like(param).t() if transposed else torch.ones_like(param)
                optimizer = stepwell.AdamW([param], max_grad_norm=1.0, backend=backend)
                optimizer.step()
                reset_peak_memory()
                before = memory_bytes("VmRSS")
                optimizer.step()
                print((memory_bytes("VmHWM") - before) / param.nbytes)
    """,
        env={"MALLOC_MMAP_THRESHOLD_": "65536"},
    )  # freed memory then leaves the process at once
    assert max(map(float, printed.split())) < 0.3


@pytest.mark.parametrize("bits", [32, 16])
def test_moments_do_not_stay_denormal(backend, bits):
    param = torch.nn.Parameter(torch.ones(5000))
    param.grad = torch.zeros_like(param)
    optimizer = stepwell.AdamW([param], state_bits=bits, backend=backend)
    optimizer.step()
    moments = [optimizer.state[param][name].fill_(1e-39) for name in ("exp_avg", "exp_avg_sq")]
    optimizer.step()
    assert not any(map(torch.any, moments))


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_gradients_too_small_to_square_do_not_blow_up_under_a_tiny_eps(backend, bits):
    weight = torch.nn.Parameter(torch.zeros(64, 64))
    sizes = torch.logspace(-24, -16, 4096).view(64, 64)
    options = {"eps": 1e-30, "weight_decay": 0, "state_bits": bits, "backend": backend}
    optimizer = stepwell.AdamW([weight], lr=1.0, **options)
    for step in range(10):
        weight.grad = sizes * (step % 2)
        optimizer.step()
    assert weight.abs().max() < 20
    assert weight[-1].mean() < -2
