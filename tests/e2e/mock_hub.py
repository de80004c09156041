"""A model hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" * 6 + "0000"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        path = urlsplit(self.path).path
        first = self.server.first.get(path)
        answer = first.pop(0)() if first else None
        status, headers, body = answer or self.server.answers.get(path, (404, {}, b"not found"))
        if wanted := self.headers.get("Range"):
            self.server.ranges.append(wanted)
        if wanted and status == 200 and self.server.honours_ranges:
            start = int(wanted.removeprefix("bytes=").removesuffix("-"))
            headers = headers | {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
            status, body = 206, body[start:]
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        cuts = self.server.cuts.get(path)
        self.wfile.write(body[: cuts.pop(0)] if cuts else body)

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    """`answers` has a status, headers and a body by path. `requests` has each one's path and authorization.

    `cuts` has, by path, the bytes after which the next bodies break off. `ranges` has the Range headers that came.
    """

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.answers = {}
        self.requests = []
        self.first = {}
        self.cuts = {}
        self.ranges = []
        self.honours_ranges = True
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def before(self, path, answer):
        """Calls `answer` for one request. Unless it returns None, that replaces the usual answer."""
        self.first.setdefault(path, []).append(answer)

    def add(self, model, name, body, status=200, revision="main", **headers):
        headers = {"X-Repo-Commit": COMMIT} | {key.replace("_", "-"): value for key, value in headers.items()}
        self.answers[f"/{model}/resolve/{revision}/{name}"] = (status, headers, body)


def hub_environment(home, endpoint, **variables):
    """Hides the machine's own settings, so that nothing but `endpoint` is asked."""
    hidden = ["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy"]
    hidden += ["ALL_PROXY", "no_proxy", "NO_PROXY", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]
    return dict.fromkeys(hidden, "") | {"HF_HOME": str(home), "HF_ENDPOINT": endpoint} | variables
