"""A Hub in memory that takes uploads as the real one does, Git LFS included, and serves them again."""

import base64
import hashlib
import http.server
import json
import threading
from typing import Any

TOKEN = "hf_secret"
COMMIT = "c" * 40
# Larger files must come by LFS, and those over a chunk in parts.
LARGEST_INLINE = 10_000


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, chunk: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.chunk = chunk
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage_url = f"http://localhost:{self.server_port}/storage"
        self.repos: dict[str, dict[str, Any]] = {}
        self.stored: dict[str, bytes] = {}
        self.parts: dict[str, bytes] = {}
        # So many of the next uploads to storage fail.
        self.outages = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(http.server.BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, body: Any = b"", **headers: str) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(data))} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self) -> None:
        match self.path.split("?")[0].strip("/").split("/"):
            case ["api", "models", owner, name] if repo := self.server.repos.get(f"{owner}/{name}"):
                self.answer(200, {"id": f"{owner}/{name}", "private": repo["private"], "sha": COMMIT})
            case [owner, name, "resolve", _, file] if file in self.server.repos[f"{owner}/{name}"]["files"]:
                data = self.server.repos[f"{owner}/{name}"]["files"][file]
                self.answer(200, data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Repo_Commit=COMMIT)
            case _:
                self.answer(404)

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        data = self.body()
        if self.server.outages:
            self.server.outages -= 1
            return self.answer(503)
        if "Authorization" in self.headers:
            return self.answer(400, b"a signed address takes no token")
        _, _, oid, *part = self.path.split("/")
        etag = hashlib.md5(data).hexdigest()
        self.server.parts[etag] = data
        if not part:
            self.server.stored[oid] = data
        return self.answer(200, ETag=etag)

    def do_POST(self) -> None:
        data, hub = self.body(), self.server
        match self.path.split("?")[0].strip("/").split("/"):
            case ["complete", oid]:
                parts = sorted(json.loads(data)["parts"], key=lambda part: part["partNumber"])
                hub.stored[oid] = b"".join(hub.parts[part["etag"]] for part in parts)
                self.answer(200, {})
            case _ if self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.answer(401, {"error": "Invalid credentials"})
            case ["api", "repos", "create"]:
                asked = json.loads(data)
                name = f"{asked.get('organization') or 'me'}/{asked['name']}"
                status = 409 if name in hub.repos else 200
                hub.repos.setdefault(name, {"private": bool(asked.get("private")), "files": {}})
                self.answer(status, {"url": f"{hub.url}/{name}"})
            case ["api", "models", _, _, "preupload", "main"]:
                modes = [
                    {"path": file["path"], "uploadMode": "lfs" if file["size"] > LARGEST_INLINE else "regular"}
                    for file in json.loads(data)["files"]
                ]
                self.answer(200, {"files": [mode | {"shouldIgnore": False} for mode in modes]})
            case [_, _, "info", "lfs", "objects", "batch"]:
                self.answer(200, {"objects": [self.grant(asked) for asked in json.loads(data)["objects"]]})
            case ["verify"]:
                oid = json.loads(data)["oid"]
                self.answer(200 if hashlib.sha256(hub.stored.get(oid, b"")).hexdigest() == oid else 422, {})
            case ["api", "models", owner, name, "commit", "main"]:
                self.commit(f"{owner}/{name}", [json.loads(line) for line in data.splitlines()])
            case _:
                self.answer(404)

    def grant(self, asked: dict[str, Any]) -> dict[str, Any]:
        hub, oid = self.server, asked["oid"]
        if oid in hub.stored:
            return asked
        upload: dict[str, Any] = {"href": f"{hub.storage_url}/{oid}"}
        if asked["size"] > hub.chunk:
            numbers = range(1, -(-asked["size"] // hub.chunk) + 1)
            parts = {f"{number:05}": f"{hub.storage_url}/{oid}/{number}" for number in numbers}
            upload = {"href": f"{hub.url}/complete/{oid}", "header": {"chunk_size": str(hub.chunk)} | parts}
        return asked | {"actions": {"upload": upload, "verify": {"href": f"{hub.url}/verify"}}}

    def commit(self, name: str, lines: list[dict[str, Any]]) -> None:
        assert lines[0]["key"] == "header" and lines[0]["value"]["summary"]
        for line in lines[1:]:
            file = line["value"]
            data = self.server.stored[file["oid"]] if line["key"] == "lfsFile" else base64.b64decode(file["content"])
            assert line["key"] == "lfsFile" or len(data) <= LARGEST_INLINE
            self.server.repos[name]["files"][file["path"]] = data
        self.answer(200, {"commitOid": COMMIT, "commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}"})
