"""Runs the scenarios in arrangements/ that are for this many ranks. Every rank runs this file.

Arguments choose scenarios by a part of their names, or after --except leave them out.
"""

import importlib
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist
from ranks import run_scenarios

dist.init_process_group("gloo", timeout=timedelta(seconds=40))
chosen = {}
for path in sorted(Path(__file__).with_name("arrangements").glob("*.py")):
    for name, function in vars(importlib.import_module(f"arrangements.{path.stem}")).items():
        if getattr(function, "ranks", None) == dist.get_world_size():
            for case in function.cases:
                label = "-".join([f"{path.stem}.{name}", *map(str, case)])
                if any(part in label for part in sys.argv[1:] or [""]) != ("--except" in sys.argv):
                    chosen[label] = partial(function, *case)
run_scenarios(chosen)
