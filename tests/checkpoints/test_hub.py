"""Models by their hub id, against a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants, hf_api

from tests.helpers import cli, metrics
from vlm_merger import UserError
from vlm_merger.checkpoints import hub as our_hub


class Hub(BaseHTTPRequestHandler):
    """One repository, maker/model. The server has its `commits`, the newest last, and the `requests` so far."""

    def do_GET(self):
        self.server.requests.append(path := urlparse(self.path).path)
        commits, parts = self.server.commits, path.split("/")
        commit = next((part for part in parts if part in commits), list(commits)[-1])
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        if "resolve" in parts:
            body = files[parts[-1]]
        elif "tree" in parts:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "maker/model", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(stock, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.requests = {"a" * 40: stock}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()
    our_hub.commit_of.cache_clear()


def command(hub, *words):
    """As a process of its own would run it. Returns its requests."""
    our_hub.commit_of.cache_clear()
    hub.requests.clear()
    cli(*words)
    return hub.requests


def edit_template(hub, stock, tmp_path):
    hub.commits["b" * 40] = edited = shutil.copytree(stock, tmp_path / "edited")
    (edited / "chat_template.jinja").write_text("{# edited #}" + (stock / "chat_template.jinja").read_text())


@pytest.mark.parametrize("models", [["model=maker/model"], ["model.vision=maker/model", "teacher=maker/model"]])
def test_a_run_keeps_its_revision_and_then_needs_no_hub(hub, stock, mixed, tmp_path, models):
    run = tmp_path / "run"
    train = "train", "stage1", *models, f"data={mixed}", f"out={run}", "steps=2", "save_every=1", "batch_size=2"
    command(hub, *train)
    expected = metrics(run, "loss")
    shutil.rmtree(run / "checkpoint-2")
    edit_template(hub, stock, tmp_path)
    command(hub, "export", "maker/model", "--out", tmp_path / "newest")
    assert "edited" in (tmp_path / "newest/chat_template.jinja").read_text()

    assert not command(hub, *train) and metrics(run, "loss") == expected
    assert not command(hub, "export", run, "--out", tmp_path / "export")
    assert "edited" not in (tmp_path / "export/chat_template.jinja").read_text()


def test_a_model_that_is_here_costs_one_request_and_works_without_an_answer(hub, stock, tmp_path, monkeypatch):
    command(hub, "export", "maker/model", "--out", tmp_path / "first")
    assert len(command(hub, "export", "maker/model", "--out", tmp_path / "second")) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not command(hub, "export", "maker/model", "--out", tmp_path / "offline")
    with pytest.raises(UserError, match="vlm-merger fetch maker/other"):
        command(hub, "export", "maker/other", "--out", tmp_path / "missing")


def test_a_revision_can_be_named(hub, stock, tmp_path):
    edit_template(hub, stock, tmp_path)
    command(hub, "export", f"maker/model@{'a' * 40}", "--out", tmp_path / "export")
    assert "edited" not in (tmp_path / "export/chat_template.jinja").read_text()
