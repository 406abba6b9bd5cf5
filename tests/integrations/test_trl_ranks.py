import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
from ranks import assert_all_pass, launch
from support import assert_same_bits, python
from tiny_base import save_base

pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's API as the Trainer's pushes need."""

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        answer = {"url": f"{url}/me/model", "commitUrl": f"{url}/me/model/commit/0"}
        answer["commitOid"] = "0" * 40
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer["files"] = [{**f, "uploadMode": "regular", "shouldIgnore": False} for f in files]
        elif "/commit/" in self.path:
            files = [
                row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"
            ]
            self.server.commits.append({f["path"]: base64.b64decode(f["content"]) for f in files})
        self.answer(answer)

    def do_GET(self):
        self.answer({"id": "me/model", "private": True})

    def answer(self, answer):
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.commits = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("engines", ["ddp fsdp2", "zero2 zero3"])
def test_trl_on_two_ranks(tmp_path, hub, subtests, engines):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    script = Path(__file__).with_name("on_trl.py")
    launch(2, script, save_base(tmp_path / "base"), *engines.split(), cwd=tmp_path, env=env)
    for rank in range(2):
        assert_all_pass(json.loads((tmp_path / f"outcomes{rank}.json").read_text()), subtests)
    assert len(hub.commits) == 2  # the checkpoint's push, and the last one
    for files in hub.commits:
        pushed = safetensors.torch.load(files["model.safetensors"])
        final = torch.load(tmp_path / "final.pt")
        assert_same_bits({name: pushed[name] for name in final}, final)


def test_a_killed_process_resumes_exactly(tmp_path):
    program = """
        import gc, os, signal, sys
        from support import assert_same_bits
        from trl_runs import SYNCED, Kill, make

        base, out = sys.argv[1:]
        gc.freeze()
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        runs = {"SFT": {}, "DPO": SYNCED, "GRPO": {"num_iterations": 2, **SYNCED}}
        runs = {method: {"max_steps": 5, "save_steps": 3, **more} for method, more in runs.items()}
        for method, more in runs.items():
            if not (child := os.fork()):
                make(method, base, f"{out}/{method}", more=more, callbacks=[Kill(5, die)]).train()
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        for method, more in runs.items():
            (unbroken := make(method, base, f"{out}/{method}-unbroken", more=more)).train()
            (resumed := make(method, base, f"{out}/{method}", more=more)).train(
                f"{out}/{method}/checkpoint-3"
            )
            assert_same_bits(dict(resumed.model.state_dict()), dict(unbroken.model.state_dict()))
            print("same")
    """
    env = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    assert python(program, save_base(tmp_path / "base"), tmp_path, env=env).count("same") == 3
