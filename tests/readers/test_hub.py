"""hf:// against a loopback server that speaks the Hub's protocol."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from logs import as_text, closed, make_state

FILES = {
    "model.safetensors": b"weights",
    "args.json": b'{"weight_decay": 0.1}',
    "checkpoint-200/model.safetensors": b"weights",
    "checkpoint-200/trainer_state.json": as_text(make_state(until=200)).encode(),
    "trainer_state.json": as_text(closed(make_state())).encode(),
}
EXPLAIN = """
import json, sys, runlore
def said(address):
    try:
        return runlore.explain(address).to_dict()
    except runlore.RunloreError as error:
        return str(error)
print(json.dumps({address: said(address) for address in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        model, action, revision, *inner = path.removeprefix("/api/models").split("/")[2:]
        inner = "/".join(inner)
        if model not in ("public", "gated"):
            self.answer(401, code="RepoNotFound")
        elif revision != "main" and len(revision) != 40:
            self.answer(404, code="RevisionNotFound")
        elif action == "tree":
            self.answer(200, json.dumps(list(listing(inner))).encode())
        elif model == "gated":
            self.answer(403, code="GatedRepo")
        else:
            self.answer(200, FILES[inner])

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
            "X-Repo-Commit": "a" * 40,
        }
        for name, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def listing(folder):
    prefix = f"{folder}/" if folder else ""
    for name in {path.removeprefix(prefix).split("/")[0] for path in FILES if path.startswith(prefix)}:
        data = FILES.get(prefix + name)
        yield {
            "type": "file" if data else "directory",
            "path": prefix + name,
            "size": len(data or ""),
            "oid": "b" * 40,
        }


def explained(endpoint, home, *addresses):
    """In a process of its own, since the client reads its endpoint as it is imported."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    environment = inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, "-c", EXPLAIN, *addresses], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return list(json.loads(done.stdout).values())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked, hub.endpoint = [], f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_it_reads_the_state_and_arguments_and_never_the_weights(server, tmp_path):
    whole, checkpoint, file, weights = explained(
        server.endpoint,
        tmp_path,
        *(
            f"hf://team/public{inner}"
            for inner in ("", "/checkpoint-200", "/trainer_state.json", "/model.safetensors")
        ),
    )
    assert [report["run"]["last_step"] for report in (whole, checkpoint, file)] == [400, 200, 400]
    assert all(report["recipe"]["weight_decay"]["value"] == 0.1 for report in (whole, checkpoint, file))
    assert whole["source"]["path"] == "hf://team/public/trainer_state.json" and "never fetches" in weights
    assert not [path for path in server.asked if "safetensors" in path]


def test_each_refusal_is_named(server, tmp_path):
    causes = {
        "hf://team/gated": "is gated",
        "hf://team/nothing": "no such repository",
        "hf://team/public@v9": "no such revision",
        "hf://team/public/other": "no such file or folder",
        "hf://team": "hf://owner/model",
    }
    for (address, cause), said in zip(
        causes.items(), explained(server.endpoint, tmp_path, *causes), strict=True
    ):
        assert said.startswith(f"{address}: ") and cause in said


def test_a_hub_that_does_not_answer(server, tmp_path):
    server.shutdown()
    server.server_close()
    assert "cannot be reached" in explained(server.endpoint, tmp_path, "hf://team/public")[0]
