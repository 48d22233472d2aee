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

from runlore.readers.hub import Hub as HubTree

from logs import as_text, closed, make_state

FILES = {
    "model.safetensors": b"weights",
    "args.json": b'{"weight_decay": 0.1}',
    "checkpoint-200/model.safetensors": b"weights",
    "checkpoint-200/trainer_state.json": as_text(make_state(until=200)).encode(),
    "trainer_state.json": as_text(closed(make_state())).encode(),
}
# The type, name and revisions of each repository.
REPOSITORIES = {
    ("models", "public"): ("main", "refs/pr/1", "refs/convert/parquet", "sweep/lr+1"),
    ("models", "gated"): ("main",),
    ("datasets", "logs"): ("main", "refs/pr/2"),
    ("spaces", "demo"): ("main",),
}
EXPLAIN = """
import json, sys, time, runlore
time.sleep = lambda _: None  # between the client's retries
def said(address):
    try:
        return runlore.explain(address).to_dict()
    except runlore.RunloreError as error:
        return str(error)
print(json.dumps({address: said(address) for address in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        parts = [unquote(part) for part in path.removeprefix("/api").split("/")[1:]]
        kind, _, model, action, revision, *inner = ["models", *parts] if parts[0] == "team" else parts
        inner = "/".join(inner)
        if (kind, model) not in REPOSITORIES:
            self.answer(401, code="RepoNotFound")
        elif revision not in REPOSITORIES[kind, model] and len(revision) != 40:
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
    assert done.returncode == 0 and "%|" not in done.stderr, done.stderr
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


@pytest.mark.parametrize(
    "roots",
    [
        {
            "team/public@refs/pr/1": "/team/public/resolve/refs%2Fpr%2F1",
            "team/public@refs%2Fpr%2F1": "/team/public/resolve/refs%2Fpr%2F1",
            "team/public@refs/convert/parquet": "/team/public/resolve/refs%2Fconvert%2Fparquet",
            "team/public@sweep%2Flr+1": "/team/public/resolve/sweep%2Flr%2B1",
        },
        {
            "models/team/public": "/team/public/resolve/main",
            "datasets/team/logs": "/datasets/team/logs/resolve/main",
            "datasets/team/logs@refs/pr/2": "/datasets/team/logs/resolve/refs%2Fpr%2F2",
            "spaces/team/demo": "/spaces/team/demo/resolve/main",
        },
    ],
    ids=["revisions", "types"],
)
def test_an_address_leads_to_its_repository_and_revision(server, tmp_path, roots):
    addresses = [f"hf://{root}{inner}" for root in roots for inner in ("", "/checkpoint-200")]
    reports = explained(server.endpoint, tmp_path, *addresses)
    assert [report["source"]["path"] for report in reports] == [f"{a}/trainer_state.json" for a in addresses]
    assert [report["run"]["last_step"] for report in reports] == [400, 200] * len(roots)
    assert {f"{url}/trainer_state.json" for url in roots.values()} <= set(server.asked)


def test_progress_bars_are_left_as_they_were(tmp_path, monkeypatch):
    from huggingface_hub import HfApi, utils

    (tmp_path / "copy").write_text("log")
    during = []

    def download(*_, **__):
        during.append(utils.are_progress_bars_disabled())
        return tmp_path / "copy"

    # Before 1.14 it returns nothing.
    disable = utils.disable_progress_bars
    monkeypatch.setattr(utils, "disable_progress_bars", lambda: disable() and None)
    monkeypatch.setattr(HfApi, "hf_hub_download", download)
    before = utils.are_progress_bars_disabled()
    assert HubTree("hf://team/public").read("hf://team/public/args.json") == b"log"
    assert (during, utils.are_progress_bars_disabled()) == ([True], before)


def test_each_refusal_is_named(server, tmp_path):
    causes = {
        "hf://team/gated": "is gated",
        "hf://team/nothing": "no such repository",
        "hf://team/public@v9": "no such revision",
        "hf://team/public/other": "no such file or folder",
        "hf://team": "hf://owner/model",
        "hf://datasets/team": "hf://datasets/owner/name",
        "hf://datasets/team/public": "no such repository",
    }
    for (address, cause), said in zip(
        causes.items(), explained(server.endpoint, tmp_path, *causes), strict=True
    ):
        assert said.startswith(f"{address}: ") and cause in said


def test_a_hub_that_does_not_answer(server, tmp_path):
    server.shutdown()
    server.server_close()
    assert "cannot be reached" in explained(server.endpoint, tmp_path, "hf://team/public")[0]
