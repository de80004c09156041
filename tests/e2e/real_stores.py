"""Others' servers on the loopback, for slow tests and benchmarks. They are filled and named as a MockStore is."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import quote

from harness import TIMEOUT, TOOLS, until
from object_store import KEY_ID, NO_PROXY, SECRET, signature


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class _Store:
    def __init__(self, folder, command, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self._folder, self._command, self._buckets = folder, command, set()

    def __enter__(self):
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        try:
            until(self._is_up, 0.2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_up(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with suppress(OSError):
            self.put("first/object", b"1")
            return True
        return False

    def _send(self, method, path, data, headers):
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT).close()

    def put(self, path, data):
        bucket, _, key = path.partition("/")
        if bucket not in self._buckets:
            self._make_bucket(bucket)
            self._buckets.add(bucket)
        self._put(bucket, key, data)

    def put_folder(self, path, folder):
        def put(file):
            self.put(f"{path}/{file.relative_to(folder)}", file.read_bytes())

        files = [file for file in folder.rglob("*") if file.is_file()]
        put(files[0])  # It makes the bucket.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, files[1:]))


class SeaweedFS(_Store):
    """An S3 server that checks signatures."""

    def __init__(self, folder):
        names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = free_ports(len(names))
        folder.mkdir(exist_ok=True)
        user = {"name": "tests", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = """-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -filer -s3
            -s3.config=s3.json -s3.port.iceberg=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock
            -master.volumeSizeLimitMB=1024 -volume.max=100""".split()  # noqa: SIM905
        options += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        super().__init__(folder, [TOOLS / "seaweedfs/bin/weed", "server", *options], ports[0])

    def environment(self, url=None):
        return {
            "AWS_ENDPOINT_URL": url or self.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        } | NO_PROXY

    def _signed_put(self, path, data):
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/us-east-1/s3/aws4_request"
        signed = {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": hashlib.sha256(data).hexdigest(),
            "x-amz-date": now,
        }
        proof = f"SignedHeaders={';'.join(signed)}, Signature={signature(SECRET, scope, 'PUT', path, {}, signed)}"
        headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, {proof}"}
        self._send("PUT", quote(path), data, signed | headers | {"Content-Type": "application/octet-stream"})

    def _make_bucket(self, bucket):
        self._signed_put(f"/{bucket}", b"")

    def _put(self, bucket, key, data):
        self._signed_put(f"/{bucket}/{key}", data)


class StorageEmulator(_Store):
    """Cloud Storage, by the package gcp-storage-emulator. It serves one request at a time."""

    def __init__(self, folder):
        [port] = free_ports(1)
        options = ["--host", "127.0.0.1", "--port", str(port), "--in-memory", "--quiet"]
        super().__init__(folder, [sys.executable, "-m", "gcp_storage_emulator", "start", *options], port)

    def environment(self, url=None):
        return {"STORAGE_EMULATOR_HOST": url or self.url} | NO_PROXY

    def _make_bucket(self, bucket):
        self._send("POST", "/storage/v1/b", json.dumps({"name": bucket}).encode(), {"Content-Type": "application/json"})

    def _put(self, bucket, key, data):
        # Its simple uploads cannot be empty.
        cut = hashlib.sha1(data).hexdigest()
        start = f"--{cut}\r\nContent-Type: application/json\r\n\r\n{json.dumps({'name': key})}\r\n"
        start += f"--{cut}\r\nContent-Type: application/octet-stream\r\n\r\n"
        headers = {"Content-Type": f"multipart/related; boundary={cut}"}
        body = start.encode() + data + f"\r\n--{cut}--".encode()
        self._send("POST", f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart", body, headers)


class Proxy:
    """Delays each request to a store by `latency` seconds, and counts the requests and the bytes of the replies.

    Give the daemon `store.environment(proxy.url)`.
    """

    def __init__(self, store, latency=0.0):
        self.latency, self.requests, self.bytes_sent = latency, 0, 0
        self._port, self._lock = store.port, threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            replies = threading.Thread(target=self._relay, args=[server, client, False], daemon=True)
            replies.start()
            self._relay(client, server, True)
            replies.join()

    def _relay(self, source, target, are_requests):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                starts_request = are_requests and data.startswith(b"GET ")
                with self._lock:
                    self.requests += starts_request
                    self.bytes_sent += 0 if are_requests else len(data)
                if starts_request:
                    time.sleep(self.latency)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
