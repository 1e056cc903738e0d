"""One server on loopback that stands in for a web server, the Hugging Face Hub and ModelScope, and can misbehave.

The hubs' routes follow their clients' source. They have not been compared with the real services.
"""

import functools
import hashlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

HF_PAGE = 5
RATE_LIMIT = {"RateLimit": '"api";r=0;t=280', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


@functools.lru_cache(maxsize=1024)
def sha256(content):
    """A real server knows its files' hashes, and does not work them out for each request."""
    return hashlib.sha256(content).hexdigest()


class Server(ThreadingHTTPServer):
    """Serves the latest `commit` under any repository's name, and at `/files/NAME`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.commits, self.head = {}, None
        self.faults = {}
        """By file: what goes wrong with its next downloads. A status, `cut`, `corrupt` or a pause in seconds."""
        self.page_faults = []
        """What goes wrong with the next requests for ModelScope's later pages. A status, or `in the body`."""
        self.downloads, self.ranges, self.requests = Counter(), [], []
        self.limited_calls = 0
        """How many of the next calls to Hugging Face's API find their window's quota used up."""
        self.ignores_range = self.omits_etag = self.is_down = False
        self.bytes_per_second = self.password = None

    def commit(self, files):
        self.head = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.head] = dict(files)
        return self.head

    def publish(self, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return self.commit({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    @property
    def files(self):
        return self.commits[self.head]

    def urls(self, query=""):
        return [f"{self.url}/files/{name}{query}" for name in self.files]

    def environment(self, home):
        """Points both clients here, and keeps them from every other host and from the user's own settings."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "MODELSCOPE_CACHE": str(home),
            "MODELSCOPE_HOME": str(home),
        }

    def handle_error(self, request, client_address):
        """Clients that are killed in the middle of a download are part of the tests."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.server.is_down:
            return None
        address = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(address.query).items()}
        self.server.requests.append(self.path)
        if self.server.limited_calls and address.path.startswith("/api/datasets/"):
            self.server.limited_calls -= 1
            return self.reply(429, headers=RATE_LIMIT)
        for route, answer in _ROUTES.items():
            if found := re.fullmatch(route, address.path):
                return answer(self, *(unquote(part or "") for part in found.groups()))
        return self.reply(404)

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            time.sleep(len(body) / (self.server.bytes_per_second or float("inf")))
            self.wfile.write(body)

    def reply_json(self, value, headers=()):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **dict(headers)})

    def commit_of(self, revision):
        return revision if revision in self.server.commits else self.server.head

    def is_in_lfs(self, commit, name):
        """Every other file is, so that both kinds of checksum and of download occur."""
        return list(self.server.commits[commit]).index(name) % 2

    def download(self, name, revision=None):
        commit = self.commit_of(revision)
        content = self.server.commits[commit].get(name)
        if content is None:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": f'"{sha256(content)}"', "X-Repo-Commit": commit}
        headers = {} if self.server.omits_etag else headers
        if "/resolve/" in self.path and self.is_in_lfs(commit, name):
            linked = {"X-Linked-ETag": headers["ETag"], "X-Linked-Size": len(content), "X-Repo-Commit": commit}
            cdn = f"http://localhost:{self.server.server_port}/cdn/{commit}/{quote(name)}?Signature=s"
            return self.reply(302, headers=linked | {"Location": cdn})
        if self.command == "HEAD":
            return self.reply(200, content, headers)
        pending = self.server.faults.get(name)
        fault = pending.pop(0) if pending else None
        if isinstance(fault, int):
            return self.reply(fault, headers={"Retry-After": 1} if fault == 429 else {})
        time.sleep(fault if isinstance(fault, float) else 0)
        content = content.swapcase() if fault == "corrupt" else content
        status, asked = 200, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.server.downloads[name] += not asked
        if asked and not self.server.ignores_range:
            first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            self.server.ranges.append((name, first))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            status, content = 206, content[first : last + 1]
        return self.reply(status, content[: len(content) // 2] if fault == "cut" else content, headers, len(content))

    def web_file(self, name):
        if self.server.password and (
            self.command == "HEAD" or self.query.get("X-Amz-Signature") != self.server.password
        ):
            return self.reply(403)
        return self.download(name)

    def hf_info(self, repository, revision):
        if repository.endswith("/unknown"):
            return self.reply(401, headers={"X-Error-Message": "Invalid username or password."})
        if revision not in ("", "main", *self.server.commits):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = self.commit_of(revision)
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        return self.reply_json(
            {"id": repository, "sha": commit} | ({} if "expand" in self.query else {"siblings": siblings})
        )

    def hf_entries(self, revision):
        files = self.server.commits[self.commit_of(revision)]
        entries = [{"type": "directory", "path": folder, "oid": "0" * 40} for folder in _folders(files)]
        for number, (name, content) in enumerate(files.items()):
            blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            lfs = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
            entries.append(
                {"type": "file", "path": name, "size": len(content), "oid": blob} | ({"lfs": lfs} if number % 2 else {})
            )
        return entries

    def hf_tree(self, revision, folder):
        prefix, deep = f"{folder}/" if folder else "", self.query.get("recursive", "").lower() == "true"
        entries = [e for e in self.hf_entries(revision) if e["path"].startswith(prefix)]
        if not entries:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        entries = [entry for entry in entries if deep or "/" not in entry["path"][len(prefix) :]]
        start = int(self.query.get("cursor", 0))
        following = f"{self.server.url}{urlsplit(self.path).path}?recursive={deep}&cursor={start + HF_PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if start + HF_PAGE < len(entries) else {}
        return self.reply_json(entries[start : start + HF_PAGE], link)

    def hf_paths(self, revision):
        wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
        self.reply_json([entry for entry in self.hf_entries(revision) if entry["path"] in wanted])

    def ms_tree(self):
        files = self.server.commits[self.commit_of(self.query.get("Revision"))]
        entries = [{"Path": folder, "Type": "tree", "Size": 0, "Sha256": ""} for folder in _folders(files)]
        entries += [
            {"Path": name, "Type": "blob", "Size": len(content), "Sha256": sha256(content)}
            for name, content in files.items()
        ]
        entries = [e for e in entries if "Root" not in self.query or e["Path"].startswith(self.query["Root"] + "/")]
        page, size = int(self.query.get("PageNumber", 1)), int(self.query.get("PageSize", 10_000))
        fault = self.server.page_faults.pop(0) if page > 1 and self.server.page_faults else None
        if isinstance(fault, int):
            return self.reply(fault)
        if fault:
            return self.reply_json({"Code": 10020101002, "Success": False, "Message": "failed", "Data": None})
        data = {"Files": entries[(page - 1) * size : page * size] or None}
        return self.reply_json({"Code": 200, "Success": True, "Data": data})


def _folders(files):
    return sorted({"/".join(name.split("/")[:depth]) for name in files for depth in range(1, name.count("/") + 1)})


_NAME = r"[^/]+/[^/]+"
_ROUTES = {
    r"/files/(.+)": _Handler.web_file,
    r"/cdn/([^/]+)/(.+)": lambda handler, commit, name: handler.download(name, commit),
    rf"/api/datasets/({_NAME})(?:/revision/([^/]+))?": _Handler.hf_info,
    rf"/api/datasets/{_NAME}/tree/([^/]+)/?(.*)": _Handler.hf_tree,
    rf"/api/datasets/{_NAME}/paths-info/([^/]+)": _Handler.hf_paths,
    rf"/datasets/{_NAME}/resolve/([^/]+)/(.+)": lambda handler, revision, name: handler.download(name, revision),
    rf"/api/v1/(?:datasets|models)/{_NAME}/repo/(?:tree|files)": _Handler.ms_tree,
    rf"/api/v1/(?:datasets|models)/{_NAME}/repo": lambda h: h.download(h.query["FilePath"], h.query.get("Revision")),
}
