"""Hugging Face's answers, from a server on loopback that gives its statuses and headers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.helpers import python

FILES = {
    "org/net": ["model.safetensors", "sub/b.pth"],
    "org/old": ["README.md", "pytorch_model.bin"],
    "org/empty": ["README.md"],
}
COMMITS = {"main": "a" * 40, "v2": "b" * 40, "refs%2Fpr%2F3": "c" * 40}
EXPECTED = {
    "org/net": "main model.safetensors",
    "org/net@v2": "v2 model.safetensors",
    "org/net@v2/sub/b.pth": "v2 sub/b.pth",
    "org/net@refs/pr/3/sub/b.pth": "refs%2Fpr%2F3 sub/b.pth",
    "org/net@v9": "has no revision v9",
    "org/gated": "is gated. Ask for access",
    "org/unknown": "there is no repository org/unknown",
    "org/old": "no file model.safetensors. Its weight files are pytorch_model.bin.",
    "org/empty": "no weight files at all",
    "org/forbidden": "access is denied",
    "org/a b": "not a valid name",
    "org/net@": "not a name on Hugging Face",
    "org/dropped": "may be offline",
    "org/uncached": "offline mode is on",
}
# The library reads its settings when it is imported, so it gets a process of its own.
SCRIPT = """
import json, sys, time
from huggingface_hub import constants
from detbench.errors import InputError
from detbench.weights.sources import fetch

time.sleep = lambda seconds: None  # between retries
answers = {}
for name in sys.argv[1:]:
    constants.HF_HUB_OFFLINE = name == "org/uncached"
    try:
        answers[name] = fetch(f"hf://{name}").read_text()
    except InputError as error:
        answers[name] = str(error)
print("\\n" + json.dumps(answers))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, name, action, revision, *file = [*path.split("/"), "", "", ""]
        repository, file = f"{owner}/{name}", "/".join(file).strip("/")
        if name == "dropped":
            return
        if name == "forbidden":
            self.answer(403)
        elif name == "gated":
            self.answer(401, error="GatedRepo")
        elif repository not in FILES:
            self.answer(401, error="RepoNotFound")
        elif revision not in COMMITS:
            self.answer(404, error="RevisionNotFound")
        elif action == "tree":
            rows = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in FILES[repository]]
            self.answer(200, json.dumps(rows))
        elif file not in FILES[repository]:
            self.answer(404, error="EntryNotFound")
        else:
            self.answer(200, f"{revision} {file}", commit=COMMITS[revision])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body="", *, error="", commit="a" * 40):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", body.encode().hex()[:80])
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        try:
            printed = python("-c", SCRIPT, *EXPECTED, env=env)
        finally:
            server.shutdown()
    return json.loads(printed.splitlines()[-1])


def test_each_name_gets_its_file_or_its_own_cause(answers):
    assert {name: text for name, text in answers.items() if EXPECTED[name] not in text} == {}
