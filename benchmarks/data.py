"""The peak memory of `stepwell train`, on some data and on several times as much.

Each figure is a process of its own, which reads and tokenises the data into an empty cache, trains
the default model for five steps and saves it. The peak is Linux's VmHWM: the most resident memory,
mapped files included.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import table
from stepwell.cli.train.corpus import builtin_documents

FILES = {"text": "a.txt", "jsonl": "a.jsonl", "csv": "a.csv", "parquet": "a.parquet"}
FILES["chat"] = "chat.jsonl"
LABELS = {"text": "Plain text", "jsonl": "JSON Lines", "csv": "CSV", "parquet": "Parquet"}
LABELS["chat"] = "Chat records in JSON Lines"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
COMMAND = """
import atexit, pathlib
from stepwell.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def documents(megabytes: float) -> Iterator[str]:
    """Seeded runs of 300 words, none repeated."""
    words, generator, left = builtin_documents()[0].split(), random.Random(0), megabytes * 1e6
    while left > 0:
        text = " ".join(generator.choices(words, k=300))
        left -= len(text)
        yield text


def write(kind: str, path: Path, texts: Iterator[str]) -> None:
    if kind == "parquet":  # as one row group, which is the hardest to read in parts
        rows = pa.table({"text": list(texts)})
        pq.write_table(rows, path, row_group_size=len(rows))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows(enumerate(texts))
        elif kind == "text":
            file.writelines(f"{text}\n" for text in texts)
        else:
            records = map(conversation, texts) if kind == "chat" else ({"text": t} for t in texts)
            file.writelines(f"{json.dumps(record)}\n" for record in records)


def conversation(text: str) -> dict[str, object]:
    turns = {"user": text[:40], "assistant": text[40:]}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def peak(kind: str, megabytes: float) -> float:
    """In megabytes."""
    with TemporaryDirectory() as folder:
        write(kind, Path(folder, FILES[kind]), documents(megabytes))
        Path(folder, "t.jinja").write_text(TEMPLATE)
        options = f"--data {FILES[kind]} --chat-template t.jinja --steps 5 --sample-tokens 0"
        options += " --seq-len 128"  # or the activations of whole conversations would set the peak
        done = subprocess.run(
            [sys.executable, "-c", COMMAND, "train", *options.split(), "--device", "cpu"],
            cwd=folder,
            env={**os.environ, "HF_DATASETS_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr)
    return int(re.findall(r"VmHWM:\s*(\d+)", done.stdout)[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs=2, default=[10, 50])
    parser.add_argument("--kinds", nargs="+", choices=FILES, default=["chat", "parquet", "text"])
    options = parser.parse_args()
    small, large = options.megabytes
    peak("text", 0.1)  # compiles the kernels, which would add to the first peak
    with ThreadPoolExecutor(2) as pool:
        highs, lows = (
            [pool.submit(peak, kind, size) for kind in options.kinds] for size in (large, small)
        )
    rows = []
    for kind, *peaks in zip(options.kinds, lows, highs, strict=True):
        low, high = (each.result() for each in peaks)
        rows.append([LABELS[kind], f"{low:.0f}", f"{high:.0f}", f"{high / low - 1:+.1%}"])
    table(["Data", f"MB, on {small:g} MB", f"MB, on {large:g} MB", "Growth"], rows)


if __name__ == "__main__":
    main()
