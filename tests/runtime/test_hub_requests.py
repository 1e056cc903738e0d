"""What a job of several ranks asks of the Hugging Face Hub, on a stand-in that counts it."""

import hashlib
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_api

from lightning_llm import SFTDataModule, SFTModule
from tests.harness.launch import succeed
from tests.harness.tiny import check_same_weights, exported, trainer, write_jsonl
from tests.tasks.chats import PLAIN_SGD, conversations, saved_model

pytestmark = pytest.mark.slow
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as `owner/model`. The first answers of its API say that the limit is reached."""

    def do_GET(self):
        path, files, asked = urlsplit(self.path).path, self.server.files, self.server.asked
        if "owner/model" not in path:
            return self.reply(404, {})
        if found := re.search(r"/resolve/[^/]+/(.+)", path):
            asked += [path] * (self.command == "HEAD")
            if (content := files.get(found[1])) is None:
                return self.reply(404, {"X-Error-Code": "EntryNotFound"})
            return self.reply(200, {"ETag": hashlib.sha256(content).hexdigest()}, content)
        asked.append(path)
        if self.server.refusals:
            self.server.refusals -= 1
            return self.reply(429, {"RateLimit": '"api";r=0;t=1'})
        if re.search(r"/tree/[^/]+/.", path):
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
        about = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, {}, dumps(listing if "/tree/" in path else about).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def fit(folder, url, devices):
    """Each rank has a cache of its own, as on a node of its own. The client read its settings before the fork."""
    torch.manual_seed(0)
    constants.HF_HUB_OFFLINE = False
    constants.ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    run = trainer(folder, devices=devices, max_steps=1, strategy="ddp")
    constants.HF_HUB_CACHE = str(folder / f"hub-{devices}-{run.local_rank}")
    module = SFTModule("owner/model", lora=True, **PLAIN_SGD)
    run.fit(module, SFTDataModule(folder / "chats.jsonl", max_length=128, batch_tokens=128, batches_per_step=3))
    module.export(folder / f"model-{devices}")


def test_three_ranks_ask_what_one_does_and_wait_out_the_limit(tmp_path):
    saved_model(tmp_path / "base")
    write_jsonl(tmp_path / "chats.jsonl", conversations(9))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        asked = {}
        for devices in (1, 3):
            hub.asked, hub.refusals = asked.setdefault(devices, []), 2
            succeed(partial(fit, tmp_path, f"http://127.0.0.1:{hub.server_port}", devices), devices)
        hub.shutdown()
    assert any("/api/" in path for path in asked[1])
    assert sorted(asked[3]) == sorted(asked[1])
    assert len(list(tmp_path.glob("hub-3-*"))) == 3
    check_same_weights(exported(tmp_path / "model-3"), exported(tmp_path / "model-1"))
