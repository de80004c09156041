"""S3 and Cloud Storage on one port of the loopback, with latency, faults, and a count of what was sent.

with MockStore() as store, Daemon(folder, "--data-root", "s3://sets", env=store.environment()) as daemon:
    store.put_folder("sets/pets", photos)  # Now s3://sets/pets and gs://sets/pets.
"""

import base64
import bisect
import hashlib
import hmac
import itertools
import json
import re
import socket
import ssl
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, quote_plus, unquote

KEY_ID = "AKIATESTKEYIDOFTRAIND"
SECRET = "test/secret+of=traind0123456789abcdef"
NO_PROXY = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


def signature(secret, scope, method, path, query, headers):
    """AWS's version 4, from the decoded path and query, as a server works it out. `headers` are the signed ones."""
    names = sorted(headers)
    pairs = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in query.items())
    lines = [method, quote(path), "&".join(map("=".join, pairs)), *(f"{name}:{headers[name]}" for name in names)]
    canonical = "\n".join([*lines, "", ";".join(names), headers["x-amz-content-sha256"]])
    text = ["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    key = b"AWS4" + secret.encode()
    for part in [*scope.split("/"), "\n".join(text)]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@dataclass
class Blob:
    data: bytes
    md5: bytes
    generation: int
    # More for a download's headers, and for Cloud Storage's description.
    headers: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)


@dataclass
class Request:
    scheme: str
    kind: str  # "list", "describe" or "read"
    path: str  # "bucket/key", or the prefix of a listing
    headers: object
    sent: int = 0  # Of an object's bytes.


class MockStore:
    """Set these at any time:

    latency    seconds before each reply
    fault      a function of the Request that gives None, a status, a (status, headers, body), or one of
               "reset", "stall", "cut" (half the body, then the end), "short" (half the range) and "flip" (a wrong byte)
    keys       S3's secrets by their ids, `token` the session token, `region` the buckets'; no keys make S3 public
    bearer     the token that Cloud Storage demands, if any
    page       the most entries of a listing's page
    services   by path, functions of (headers, body) that give (status, text), for those that hand out credentials
    """

    def __init__(self, certificate=None):
        self.latency, self.fault, self.page = 0, lambda request: None, 1000
        self.keys, self.token, self.region, self.bearer = {KEY_ID: SECRET}, None, "us-east-1", None
        self.services, self.objects, self.requests = {}, {}, []
        self.connections = self.most_at_once = self._at_once = 0
        self._names, self._generations = [], itertools.count(1)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.store = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def environment(self, **more):
        keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        return {"AWS_ENDPOINT_URL": self.url, "STORAGE_EMULATOR_HOST": self.url} | keys | NO_PROXY | more

    def put(self, path, data):
        """`path` is "bucket/key"."""
        with self._lock:
            self.objects[path] = Blob(data, hashlib.md5(data).digest(), next(self._generations))
            self._names = None
        return self.objects[path]

    def put_folder(self, path, folder):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{path}/{file.relative_to(folder)}", file.read_bytes())

    def delete(self, path):
        with self._lock:
            del self.objects[path]
            self._names = None

    @property
    def bytes_sent(self):
        """Of objects, since `requests` was last cleared."""
        return sum(request.sent for request in self.requests)

    def names(self):
        with self._lock:
            if self._names is None:
                self._names = sorted(self.objects)
            return self._names

    def page_of(self, prefix, token, most):
        """The objects and the prefixes directly under `prefix`, and the next page's token."""
        names, objects, prefixes = self.names(), [], []
        at = bisect.bisect_left(names, base64.b64decode(token[3:]).decode() if token else prefix)
        while at < len(names) and names[at].startswith(prefix):
            if len(objects) + len(prefixes) == min(most, self.page):
                return objects, prefixes, "+/=" + base64.b64encode(names[at].encode()).decode()
            name, slash, _ = names[at][len(prefix) :].partition("/")
            (prefixes if slash else objects).append(prefix + name + slash)
            at = bisect.bisect_left(names, prefix + name + "0") if slash else at + 1
        return objects, prefixes, None


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Workers are killed in the middle of requests."""


def s3_error(status, code, message="", **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.store = self.server.store
        with self.store._lock:
            self.store.connections += 1

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.plain_path, self.query = unquote(path), dict(parse_qsl(query, keep_blank_values=True))
        if service := self.store.services.get(path):
            status, text = service(self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            return self.reply(status, {}, text.encode())
        request = self.understand()
        with self.store._lock:
            self.store.requests.append(request)
            self.store._at_once += 1
            self.store.most_at_once = max(self.store.most_at_once, self.store._at_once)
        try:
            time.sleep(self.store.latency)
            return self.serve(request, self.store.fault(request))
        finally:
            with self.store._lock:
                self.store._at_once -= 1

    do_POST = do_PUT = do_GET

    def understand(self):
        if found := re.fullmatch(r"(/download)?/storage/v1/b/([^/]+)/o(?:/(.+))?", self.plain_path, re.DOTALL):
            kind = "read" if found[1] else "describe" if found[3] else "list"
            return Request("gs", kind, f"{found[2]}/{found[3] or self.query['prefix']}", self.headers)
        if "list-type" in self.query:
            return Request("s3", "list", f"{self.plain_path.strip('/')}/{self.query['prefix']}", self.headers)
        is_probe = self.headers["Range"] == "bytes=0-0" and "If-Match" not in self.headers
        return Request("s3", "describe" if is_probe else "read", self.plain_path[1:], self.headers)

    def serve(self, request, fault):
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        if isinstance(fault, int):
            fault = s3_error(fault, "SlowDown")
        answer = fault if isinstance(fault, tuple) else self.refusal(request) or self.answer(request, fault)
        status, headers, body = answer
        if fault not in ("cut", "stall"):
            return self.reply(status, headers, body)
        self.reply(status, headers, body[: len(body) // 2], len(body))
        self.close_connection = True
        if fault == "stall":
            with suppress(OSError):
                self.connection.recv(1)  # Until the client gives up.
        return None

    def reply(self, status, headers, body, length=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body) if length is None else length}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def refusal(self, request):
        store, authorization = self.store, self.headers.get("Authorization", "")
        if request.scheme == "gs":
            is_refused = store.bearer and authorization != f"Bearer {store.bearer}"
            return is_refused and (401, {}, json.dumps({"error": {"message": f"Invalid: {authorization}"}}).encode())
        if not store.keys:
            return None
        found = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)", authorization
        )
        if not found:
            return s3_error(403, "AccessDenied", "Access Denied")
        key_id, scope, names, given = found.groups()
        if key_id not in store.keys:
            return s3_error(403, "InvalidAccessKeyId", f"There is no {key_id}")
        if scope.split("/")[1] != store.region:
            return s3_error(301, "PermanentRedirect", **{"x-amz-bucket-region": store.region})
        if self.headers["x-amz-security-token"] != store.token:
            return s3_error(400, "ExpiredToken", f"{self.headers['x-amz-security-token']} has expired")
        signed = {name.lower(): value for name, value in self.headers.items() if name.lower().startswith("x-amz-")}
        signed |= {name: self.headers[name] for name in names.split(";")}
        if given != signature(store.keys[key_id], scope, "GET", self.plain_path, self.query, signed):
            return s3_error(403, "SignatureDoesNotMatch")
        return None

    def answer(self, request, fault):
        if request.kind == "list":
            return self.listing(request)
        blob = self.store.objects.get(request.path)
        if blob is None:
            return s3_error(404, "NoSuchKey")
        if request.scheme == "gs" and request.kind == "describe":
            return 200, {}, json.dumps(self.description(request.path)).encode()
        etag, generation = f'"{blob.md5.hex()}"', str(blob.generation)
        if self.headers.get("If-Match", etag) != etag or self.query.get("ifGenerationMatch", generation) != generation:
            return s3_error(412, "PreconditionFailed")
        status, headers, first, end = 200, {"ETag": etag, "x-goog-generation": generation}, 0, len(blob.data)
        if found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, first, end = 206, int(found[1]), min(int(found[2]) + 1, end)
            if first >= end:
                return s3_error(416, "InvalidRange")
        if fault == "short" and end - first > 1:
            status, end = 206, (first + end) // 2
        if status == 206:
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(blob.data)}"
        body = blob.data[first:end]
        request.sent = len(body) // (2 if fault in ("cut", "stall") else 1)
        return status, headers | blob.headers, body[:-1] + bytes([body[-1] ^ 1]) if fault == "flip" else body

    def description(self, path):
        blob = self.store.objects[path]
        sizes = {"size": str(len(blob.data)), "generation": str(blob.generation)}
        return {"name": path.partition("/")[2], "md5Hash": base64.b64encode(blob.md5).decode()} | sizes | blob.fields

    def listing(self, request):
        names, bucket = self.store.names(), request.path.partition("/")[0] + "/"
        if not "".join(names[bisect.bisect_left(names, bucket) :][:1]).startswith(bucket):
            return s3_error(404, "NoSuchBucket")
        token = self.query.get("continuation-token") or self.query.get("pageToken")
        most = int(self.query.get("max-keys") or self.query["maxResults"])
        objects, prefixes, token = self.store.page_of(request.path, token, most)
        prefixes = [prefix.removeprefix(bucket) for prefix in prefixes]
        if request.scheme == "gs":
            page = {"items": list(map(self.description, objects)), "prefixes": prefixes, "nextPageToken": token}
            return 200, {}, json.dumps({name: value for name, value in page.items() if value}).encode()
        parts = [f"<EncodingType>url</EncodingType><IsTruncated>{'true' if token else 'false'}</IsTruncated>"]
        parts += [f"<NextContinuationToken>{token}</NextContinuationToken>"] if token else []
        for path in objects:
            key, blob = quote_plus(path.removeprefix(bucket), safe="/"), self.store.objects[path]
            facts = f"<ETag>&quot;{blob.md5.hex()}&quot;</ETag><Size>{len(blob.data)}</Size>"
            parts.append(f"<Contents><Key>{key}</Key>{facts}</Contents>")
        parts += [f"<CommonPrefixes><Prefix>{quote_plus(one, safe='/')}</Prefix></CommonPrefixes>" for one in prefixes]
        return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()
