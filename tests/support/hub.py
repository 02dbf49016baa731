"""A stand-in for the Hugging Face hub on the loopback interface, which the real client downloads from and pushes to."""

import base64
import hashlib
import json
import os
import re
import socket
import threading
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

WRITER, READER = "hf_" + "w1" * 17, "hf_" + "r2" * 17  # two tokens of the user `me`, who is in the organisation `team`

Request = namedtuple("Request", "method path origin")  # `origin` is the client's HF_HUB_USER_AGENT_ORIGIN


class Refusal(Exception):
    """Its arguments are the status, the error code and any further headers."""


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)  # the files of each
    refs: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files):
        sha = self.refs["main"] = hashlib.sha1(repr([list(self.commits), files]).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        if (sha := self.refs.get(revision or "main", revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha


class Hub:
    """The repositories by name, with `datasets/` before a data set's. A request that `fails` matches is refused."""

    def __init__(self):
        self.repositories, self.requests, self.objects = {}, [], {}
        self.address = self.fails = None
        self.hangs_up = False  # as if it were out of reach

    def publish(self, name, files, private=False):
        """Moves `main` to a new commit of `files`, which are a folder or the content by name. Returns the commit."""
        if isinstance(files, Path):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        return self.repositories.setdefault(name, Repository(private)).commit(files)

    def variables(self, home):
        """The environment of a process that uses this hub, and the caches in `home`."""
        quiet = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        caches = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_DATASETS_CACHE": home / "datasets"}
        own = {"HF_ENDPOINT": self.address, "HF_HUB_OFFLINE": "0", "HF_TOKEN": WRITER, "no_proxy": "*"}
        return quiet | own | {name: str(path) for name, path in caches.items()}

    def answer(self, method, path, body, token):
        """Returns JSON, or bytes with their headers."""
        if self.fails and re.search(self.fails, f"{method} {path}"):
            raise Refusal(403, f"Storage is full for {token}")
        if path == "/api/whoami-v2":
            if token not in (WRITER, READER):
                raise Refusal(401, f"Invalid token {token}")
            role = "write" if token == WRITER else "read"
            orgs = [{"name": "team", "roleInOrg": "write"}, {"name": "guests", "roleInOrg": "read"}]
            return {"name": "me", "orgs": orgs, "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self._check_writer(name, token)
            self.publish(name, {".gitattributes": b""}, asked.get("private") or asked.get("visibility") == "private")
            return {"url": f"{self.address}/{name}"}
        if found := re.fullmatch(r"/objects/(\w+)", path):
            self.objects[found[1]] = body
            return {}
        if found := re.fullmatch(r"/(.+)\.git/info/lfs/objects/batch", path):
            self._check_writer(found[1], token)
            upload = lambda oid: {"actions": {"upload": {"href": f"{self.address}/objects/{oid}"}}}  # noqa: E731
            listed = json.loads(body)["objects"]
            return {"objects": [each | ({} if each["oid"] in self.objects else upload(each["oid"])) for each in listed]}
        if found := re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            repository = self._visible(found[1], token)
            sha = repository.resolve(found[2])
            if (content := repository.commits[sha].get(found[3])) is None:
                raise Refusal(404, "EntryNotFound", {"X-Repo-Commit": sha})
            return content, {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if found := re.fullmatch(r"/api/(?:models/|(datasets/))([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)(/.*)?)?", path):
            return self._about((found[1] or "") + found[2], *found.groups()[2:], body, token)
        raise Refusal(404, "No such route")

    def _about(self, name, action, revision, below, body, token):
        repository = self._visible(name, token)
        if action in ("auth-check", "preupload", "commit"):
            self._check_writer(name, token)
        if action == "auth-check":
            return {}
        sha = repository.resolve(revision)
        files = repository.commits[sha]
        listed = [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in files.items()
        ]
        if action == "tree":
            if below:
                raise Refusal(404, "EntryNotFound")
            return listed
        if action == "paths-info":
            return [each for each in listed if each["path"] in unquote(body.decode())]
        if action == "preupload":
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if action == "commit":
            sha = repository.commit(self._changed(dict(files), body))
            return {"commitOid": sha, "commitUrl": f"{self.address}/{name}/commit/{sha}"}
        siblings = [{"rfilename": path} for path in files]
        return {"id": name.removeprefix("datasets/"), "sha": sha, "private": repository.private, "siblings": siblings}

    def _changed(self, files, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return files

    def _visible(self, name, token):
        repository = self.repositories.get(name)
        if not repository or (repository.private and token not in (WRITER, READER)):
            raise Refusal(404 if token in (WRITER, READER) else 401, "RepoNotFound")
        return repository

    def _check_writer(self, name, token):
        if token != WRITER or name.partition("/")[0] not in ("me", "team"):
            raise Refusal(403, "Forbidden")


@contextmanager
def serving_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            path, origin = unquote(urlsplit(self.path).path), re.search(r"origin/(\S+)", self.headers["User-Agent"])
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
            hub.requests.append(Request(self.command, path, origin and origin[1]))
            if hub.hangs_up:
                return
            try:
                status, reply = 200, hub.answer(self.command, path, body, token)
                content, headers = reply if isinstance(reply, tuple) else (json.dumps(reply).encode(), {})
            except Refusal as refusal:
                status, code, headers = (*refusal.args, {})[:3]
                content, headers = json.dumps({"error": code}).encode(), headers | {"X-Error-Code": code}
            if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                status, content = 206, content[int(part[1]) : int(part[2]) + 1]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


def use_hub(hub, home, monkeypatch):
    """Points this process at the hub, with empty caches in `home`. The libraries have already read the environment."""
    import datasets
    from huggingface_hub import constants, utils

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in hub.variables(home).items():
        monkeypatch.setenv(name, value)
    for module, values in {
        constants: {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        datasets.config: {
            "HF_ENDPOINT": hub.address,
            "HUB_DATASETS_URL": hub.address + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": home / "datasets",
            "DOWNLOADED_DATASETS_PATH": home / "datasets/downloads",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
        },
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    set_offline(False, monkeypatch)
    look_up = socket.getaddrinfo

    def this_machine_only(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", None), f"The tests may not reach {host}."
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", this_machine_only)
    utils.close_session()  # an earlier one may know a proxy


def set_offline(is_offline, monkeypatch):
    import datasets
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)
