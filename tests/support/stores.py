"""Checkpoints to put in a store, and a web server on loopback that also speaks as the Hub."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import torch

AWKWARD_NAMES = ["a b", "epoch=2", "100%25", "#1", "why?", "[x]", "a+b", "é"]
OPTIMIZER_BYTES = 4_000_000
_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"weight": torch.randn(200, 200, generator=generator)}


def checkpoint(seed):
    """A training file, most of which is the optimizer's state."""
    optimizer = {"param_groups": [], "state": {0: {"exp_avg": torch.ones(OPTIMIZER_BYTES // 4)}}}
    torch.save({"model": state(seed), "optimizer": optimizer}, buffer := io.BytesIO())
    return buffer.getvalue()


def content(source):
    return source.read(0, source.size)


class Web:
    """Serves `files` by path. `sent` counts the bytes of each, and `requests` lists the URLs."""

    def __init__(self):
        self.files, self.sent, self.requests = {}, {}, []
        self.ranges = self.etags = self.lengths = True
        self.signature = self.status = self.token = None
        # For the Hub: {(kind, repository): {revision: commit}}. The files are at /COMMIT/PATH.
        self.repositories = {}
        # If set, the Hub's index names this commit, whichever one its files are from.
        self.stale_commit = None
        # The headers of a 429 for each of the next requests whose path has `limited` in it.
        self.limited, self.refusals = "", []
        # The Hub's listings wait until this is set.
        self.may_list = threading.Event()
        self.may_list.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.web = self
        self._server.handle_error = lambda *_: None  # clients hang up on bodies they do not need
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def commit(self, files, revision="main", repository=("model", "org/net")):
        commit = hashlib.sha1(repr((len(self.files), revision)).encode()).hexdigest()
        self.repositories.setdefault(repository, {}).update({revision: commit, commit: commit})
        self.files |= {f"/{commit}/{path}": data for path, data in files.items()}
        return commit

    def below(self, folder):
        """The names in a folder; those of folders end in a slash."""
        inner = (path.removeprefix(folder) for path in self.files if path.startswith(folder))
        return sorted({"".join(path.partition("/")[:2]) for path in inner})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        web, url = self.server.web, urlsplit(self.path)
        web.requests.append(self.path)
        path, self.query = unquote(url.path), parse_qs(url.query)
        if web.refusals and web.limited in path:
            self.reply(429, headers=web.refusals.pop(0))
        elif web.status:
            self.reply(web.status)
        elif file := _FILE.fullmatch(path):
            self.hub_file(*file.groups())
        elif web.signature and self.query.get("X-Amz-Signature") != [web.signature]:
            self.reply(403)
        elif api := _API.fullmatch(url.path):
            self.hub(*api.groups())
        elif path in web.files:
            self.file(path)
        elif not (names := web.below(path.rstrip("/") + "/")):
            self.reply(404)
        elif not path.endswith("/"):
            self.reply(301, headers={"Location": url.path + "/"})
        else:
            links = "".join(f'<a href="{quote(name)}">x</a>' for name in ["../", *names])
            self.reply(200, links.encode(), {"Content-Type": "text/html"})

    def do_HEAD(self):
        web, file = self.server.web, _FILE.fullmatch(unquote(urlsplit(self.path).path))
        kind, repository, revision, _ = file.groups() if file else [None] * 4
        if not (commit := web.repositories.get((kind or "model", repository), {}).get(revision)):
            return self.reply(404 if file else 501)
        if web.token and self.headers["Authorization"] != f"Bearer {web.token}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        return self.reply(200, headers={"X-Repo-Commit": commit})

    def file(self, path):
        web, status = self.server.web, 200
        data = web.files[path]
        headers = {"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"} if web.etags else {}
        headers |= {"ETag": f'"{hash(data)}"'} if web.etags else {}
        if web.ranges and (asked := self.headers["Range"]):
            if not data:
                return self.reply(416)
            first, last = map(int, re.findall(r"\d+", asked))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        web.sent[path] = web.sent.get(path, 0) + len(data)
        return self.reply(status, data, headers)

    def hub(self, kind, repository, what, revision, path):
        web = self.server.web
        if (kind, repository) not in web.repositories:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := web.repositories[kind, repository].get(unquote(revision or "main"))):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if what != "tree":
            files = [name for name in web.below(f"/{commit}/") if not name.endswith("/")]
            info = {"id": repository, "sha": web.stale_commit or commit}
            info["siblings"] = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps(info).encode())
        web.may_list.wait()
        prefix = unquote(path) + "/" if path else ""
        if not (names := web.below(f"/{commit}/{prefix}")):
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        start = int(self.query.get("cursor", [0])[0])
        page = [
            {
                "type": "directory" if name.endswith("/") else "file",
                "path": prefix + name.rstrip("/"),
                "size": len(web.files.get(f"/{commit}/{prefix}{name}", b"")),
                "oid": "0" * 40,
            }
            for name in names[start : start + 3]
        ]
        link = f'<{web.url}{urlsplit(self.path).path}?cursor={start + 3}>; rel="next"'
        more = {"Link": link} if names[start + 3 :] else {}
        return self.reply(200, json.dumps(page).encode(), more)

    def hub_file(self, kind, repository, revision, path):
        web = self.server.web
        if web.token and self.headers["Authorization"] != f"Bearer {web.token}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        commit = web.repositories[kind or "model", repository][revision]
        if f"/{commit}/{path}" not in web.files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        signed = f"?X-Amz-Signature={web.signature}" if web.signature else ""
        return self.reply(302, headers={"Location": quote(f"/{commit}/{path}") + signed})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.web.lengths else {}
        for key, value in (length | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)
