"""Calls any RPC by its name, over gRPC or REST, with clients that share no code with ours."""

import base64
import json
import subprocess
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlencode

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from harness import ROOT, TIMEOUT


@cache
def job_service():
    command = ["protoc", f"-I{ROOT / 'proto'}", "--include_imports", "-o/dev/stdout", "traind/v1/job_service.proto"]
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command)).file:
        pool.Add(file)
    return pool.FindServiceByName("traind.v1.JobService")


def file_part(path, data):
    return {"path": path, "data": base64.b64encode(data).decode()}


def bearer(token):
    return {} if token is None else {"authorization": f"Bearer {token}"}


class Grpc:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def open(self, token, rpc, requests):
        """The stream of replies. `requests` yields dicts in the JSON mapping. On the wire, every call is a stream."""
        method = job_service().methods_by_name[rpc]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = self.channel.stream_stream(
            f"/{job_service().full_name}/{rpc}",
            lambda fields: json_format.ParseDict(fields, request()).SerializeToString(),
            reply.FromString,
        )
        return call(iter(requests), metadata=list(bearer(token).items()), timeout=TIMEOUT)

    def status(self, token, rpc, fields):
        return ending_of(self.open(token, rpc, [fields]))


def ending_of(stream):
    """Reads a gRPC stream to its end, and returns the name of its status."""
    try:
        list(stream)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


class Rest:
    def __init__(self, daemon):
        self.address = daemon.http
        self.routes = [
            (operation["operationId"], method.upper(), path)
            for path, methods in json.loads(daemon.get("/openapi.json"))["paths"].items()
            for method, operation in methods.items()
        ]

    def open(self, token, rpc, fields, **headers):
        ((method, path),) = (route[1:] for route in self.routes if route[0] == rpc)
        query = {
            name: "true" if value is True else value for name, value in fields.items() if f"{{{name}}}" not in path
        }
        body = None
        if "spec" in query:
            body = json.dumps(query.pop("spec"))
        elif "data" in query:
            body = base64.b64decode(query.pop("data"))
        elif parts := query.pop("files", None) or query.pop("blobs", None):
            headers["Content-Type"] = "multipart/form-data; boundary=edge"
            head = '--edge\r\nContent-Disposition: form-data; name="file"; filename="{path}"\r\n\r\n'
            body = b"".join(head.format(**part).encode() + base64.b64decode(part["data"]) + b"\r\n" for part in parts)
            body += b"--edge--\r\n"
        connection = HTTPConnection(self.address, timeout=TIMEOUT)
        target = f"{path.format(**fields)}?{urlencode(query, doseq=True)}".removesuffix("?")
        connection.request(method, target, body, bearer(token) | headers)
        return connection.getresponse()

    def status(self, token, rpc, fields):
        with self.open(token, rpc, fields) as response:
            body = response.read()
        last_line = body.rstrip().rpartition(b"\n")[2]
        has_failed = response.status != 200 or last_line.startswith(b'{"error"')
        return json.loads(last_line)["error"]["status"] if has_failed else "OK"
