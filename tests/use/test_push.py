"""`--push`, through the real huggingface_hub, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from types import SimpleNamespace

import flask
import huggingface_hub
import pytest
from werkzeug.serving import make_server

TOKEN = "hf_dummy_token_for_tests"
MODEL = "/api/models/someone/fables"


def stand_in(hub):
    """The calls of an upload. Weights go through Git LFS, and other files inside the commit."""
    app, request, blobs = flask.Flask(__name__), flask.request, {}

    @app.before_request
    def authorize():
        if request.method == "POST" and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return {"error": "Invalid credentials"}, 401
        return None

    @app.post("/api/repos/create")
    def create():
        hub.private = request.json.get("private") or request.json.get("visibility") == "private"
        return {"url": f"{request.host_url}someone/fables"}

    @app.post("/api/validate-yaml")
    def validate():
        return {}

    @app.post(f"{MODEL}/branch/<path:branch>")
    def branch(branch):
        hub.branches.setdefault(branch, dict(hub.branches["main"]))
        return {}

    @app.get(f"{MODEL}/revision/<path:branch>")  # huggingface_hub 0.34 asks whether it has Xet
    def describe(branch):
        return {"id": "someone/fables", "xetEnabled": False}

    @app.get(f"{MODEL}/tree/<path:branch>")
    def tree(branch):
        return [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in hub.branches[branch]]

    @app.post(f"{MODEL}/preupload/<path:branch>")
    def preupload(branch):
        def mode(path):
            return "lfs" if path.endswith((".safetensors", ".onnx")) else "regular"

        paths = [file["path"] for file in request.json["files"]]
        return {"files": [{"path": p, "uploadMode": mode(p), "shouldIgnore": False} for p in paths]}

    @app.post("/someone/fables.git/info/lfs/objects/batch")
    def batch():
        objects = json.loads(request.data)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{request.host_url}blobs/{entry['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    @app.put("/blobs/<oid>")
    def blob(oid):
        blobs[oid] = request.get_data()
        return {}

    @app.post(f"{MODEL}/commit/<path:branch>")
    def commit(branch):
        files = hub.branches[branch]
        for line in map(json.loads, request.get_data().splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return {"commitUrl": f"{request.host_url}someone/fables/commit/abc", "commitOid": "abc"}

    return app


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = SimpleNamespace(branches={"main": {}}, private=None)
    server = make_server("127.0.0.1", 0, stand_in(hub), threaded=True)
    # The library reads $HF_ENDPOINT and its like once, when it is imported.
    constants, url = huggingface_hub.constants, f"http://127.0.0.1:{server.port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    assert huggingface_hub.HfApi().endpoint == url
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield hub
    server.shutdown()


def test_a_branch_gets_the_export_byte_for_byte_and_keeps_no_older_one(cli, run, hub, tmp_path):
    folder = tmp_path / "model"
    hub.branches["main"] = {"onnx/model.onnx": b"an older model", "LICENSE": b"mine"}
    result = cli("export", run, "--to", folder, "--push", "someone/fables", "--revision", "step-10")
    written = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert hub.branches["step-10"] == {**written, "LICENSE": b"mine"}
    assert set(hub.branches["main"]) == {"onnx/model.onnx", "LICENSE"}
    assert hub.private
    assert "model='someone/fables', revision='step-10'" in written["README.md"].decode()
    assert "/commit/abc" in result.out


def test_a_refused_push_keeps_the_export_and_hides_the_token(cli, run, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_another_dummy")
    result = cli("export", run, "--to", tmp_path / "model", "--push", "someone/fables", code=1)
    assert "401" in result.err and "hf_another_dummy" not in result.err
    assert (tmp_path / "model/config.json").exists()
    assert hub.branches == {"main": {}}


@pytest.mark.parametrize(
    ("name", "fix"), [("a/b/c", "OWNER/NAME"), ("fables", "OWNER/NAME"), ("a/b", "HF_TOKEN")]
)
def test_mistakes_are_found_before_any_work(cli, run, hub, tmp_path, monkeypatch, name, fix):
    monkeypatch.delenv("HF_TOKEN")
    assert fix in cli("export", run, "--to", tmp_path / "model", "--push", name, code=2).err
    assert not (tmp_path / "model").exists()
