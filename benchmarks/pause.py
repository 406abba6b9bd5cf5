"""What a background save costs the 52M bf16 model's training, beside `dcp.async_save`."""

import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import stepwell
from benchmarks.harness import Timing, llama_shapes, parameters, table, timing_options

Finish = Callable[[], object]


def main() -> None:
    options = timing_options(__doc__, rounds=15)
    warnings.filterwarnings("ignore", module="torch.distributed")
    model = nn.ParameterList(parameters(llama_shapes(), torch.bfloat16))
    optimizer = stepwell.AdamW(model.parameters(), max_grad_norm=1.0)
    optimizer.step()
    tensors = [*model.state_dict().values()]
    tensors += [tensor for each in optimizer.state.values() for tensor in each.values()]
    plain = {str(index): tensor for index, tensor in enumerate(tensors)}
    copies, steps = [tensor.clone() for tensor in tensors], count(1)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        state = {"model": model, "optimizer": optimizer}
        checkpoints = stepwell.Checkpoints(Path(folder, "run"), state, background=True, keep=1)

        def copy() -> Finish:
            torch._foreach_copy_(copies, tensors)
            return tuple

        def save() -> Finish:
            checkpoints.save(next(steps))
            return checkpoints.wait

        def async_save() -> Finish:
            return dcp.async_save(plain, checkpoint_id=Path(folder, "dcp")).result

        ways = {"A plain copy": copy, "stepwell": save, "`dcp.async_save`": async_save}
        marks: dict[str, list[list[float]]] = {name: [] for name in ways}
        for turn in range(options.rounds + 1):
            for name, way in random.Random(turn).sample(list(ways.items()), len(ways)):
                os.sync()
                optimizer.step()
                start, finish = time.perf_counter(), way()
                marks[name].append(own := [time.perf_counter() - start])
                for _ in range(10):
                    optimizer.step()
                own.append(time.perf_counter() - start)
                finish()
                own.append(time.perf_counter() - start)
    times = {n: [Timing(list(each)) for each in zip(*m[1:], strict=True)] for n, m in marks.items()}
    size = sum(tensor.nbytes for tensor in tensors)
    copied = times["A plain copy"][0].median
    header = "The pause, ms", "Over a plain copy", "With ten updates, ms", "Until it is written, ms"
    table(
        [f"{size / 1e9:.2f} GB in the background", *header],
        [
            [name, pause, f"{pause.median / copied:.2f}x", *rest]
            for name, (pause, *rest) in times.items()
        ],
    )


if __name__ == "__main__":
    main()
