"""Where the daemon finds its keys. Every service that hands them out is a mock's."""

import base64
import json
import subprocess
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from harness import Trainctl
from object_store import KEY_ID, NO_PROXY, SECRET, MockStore, s3_error
from sample_data import write_npy

TOKEN = "SessionToken0123456789"


class Bucket:
    """Plans a job on a bucket, with a private daemon that has only the given variables."""

    def __init__(self, store, folder):
        self.store, self.folder, self.ctl = store, folder, Trainctl(folder)
        store.put_folder("sets/arrays", Path(write_npy(folder / "arrays", 8)))
        self.env = {
            "AWS_ENDPOINT_URL_S3": store.url,
            "STORAGE_EMULATOR_HOST": "",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{store.url}/storage/v1/",
            "TRAIND_STORE_TIMEOUT": "1",
        } | NO_PROXY

    def __call__(self, scheme="s3", status=0, **env):
        job = {"model": {"name": "resnet18"}, "data": {"train": f"{scheme}://sets/arrays"}, "batch": 4}
        error = self.ctl(
            "plan", job, status=status, env=self.env | {name: str(one) for name, one in env.items()}
        ).stderr
        assert not any(secret in error for secret in (KEY_ID, SECRET, TOKEN))
        return error


@pytest.fixture
def plan(tmp_path):
    with MockStore() as store:
        yield Bucket(store, tmp_path)


def test_keys_that_are_missing_or_refused_are_named_and_not_shown(plan):
    keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    assert "the daemon has no keys" in plan(status=2)
    error = plan(status=2, **keys, AWS_SESSION_TOKEN=TOKEN)
    assert "refuses the keys from AWS_ACCESS_KEY_ID" in error
    assert "ExpiredToken" in error
    plan.store.fault = lambda request: s3_error(403, "AccessDenied", f"{KEY_ID} may not")
    assert "AccessDenied: * may not" in plan(status=2, **keys)
    assert "must be a URL" in plan(status=2, AWS_ENDPOINT_URL_S3=plan.store.url.replace("//", f"//{KEY_ID}@"))


def test_a_profile_gives_the_keys_and_the_store_its_region(plan):
    plan.store.token, plan.store.region = TOKEN, "eu-north-1"
    keys = f"aws_access_key_id = {KEY_ID}\r\nAWS_SECRET_ACCESS_KEY={SECRET} \r\naws_session_token = {TOKEN}\r\n"
    (plan.folder / "credentials").write_text(
        f"\ufeff[default]\r\naws_access_key_id=x\r\n; a note\r\n[ team ]\r\n{keys}"
    )
    (plan.folder / "config").write_text(
        f"[profile team]\nregion=us-west-2\ns3 =\n  endpoint_url = {plan.store.url}\n", "utf-16"
    )
    files = {"AWS_SHARED_CREDENTIALS_FILE": plan.folder / "credentials", "AWS_CONFIG_FILE": plan.folder / "config"}
    plan(**files, AWS_PROFILE="team")
    assert "/us-west-2/" in plan.store.requests[0].headers["Authorization"]
    assert "no such profile" in plan(status=2, **files, AWS_PROFILE="other")


@pytest.mark.slow
def test_a_public_bucket_needs_no_keys_and_a_missing_one_is_named(plan):
    plan.store.keys = {}
    plan()
    plan("gs")
    assert not any("Authorization" in request.headers for request in plan.store.requests)
    for path in list(plan.store.objects):
        plan.store.delete(path)
    assert "there is no bucket s3://sets" in plan(status=2)


@pytest.mark.slow
def test_a_role_is_asked_for_at_the_service_that_a_variable_names(plan):
    store, roles = plan.store, "/latest/meta-data/iam/security-credentials/"
    store.token = TOKEN
    tokens = iter(["expired"])

    def keys(name, value):
        def give(headers, _):
            fields = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": next(tokens, TOKEN)}
            return (200, json.dumps(fields)) if headers[name] == value else (401, "")

        return give

    store.services = {
        "/latest/api/token": lambda *_: (200, "pass"),
        roles: lambda *_: (200, "trainer\n"),
        roles + "trainer": keys("X-aws-ec2-metadata-token", "pass"),
        "/task": keys("Authorization", "task"),
    }
    plan(AWS_EC2_METADATA_SERVICE_ENDPOINT=store.url)
    plan(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{store.url}/task", AWS_CONTAINER_AUTHORIZATION_TOKEN="task")
    assert "gives no keys (HTTP 401)" in plan(status=2, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{store.url}/task")
    assert "has no keys" in plan(
        status=2, AWS_EC2_METADATA_SERVICE_ENDPOINT=store.url, AWS_EC2_METADATA_DISABLED="true"
    )


def openssl(*arguments, data=None):
    return subprocess.run(["openssl", *map(str, arguments)], input=data, capture_output=True, check=True).stdout


@pytest.mark.slow
def test_googles_credentials_are_traded_for_a_token(plan):
    store, key, file = plan.store, plan.folder / "key.pem", plan.folder / "account.json"
    openssl("genrsa", "-out", key, 2048)
    store.bearer, granted = TOKEN, (200, json.dumps({"access_token": TOKEN, "expires_in": 3599}))

    def grant(_, body):
        form = dict(parse_qsl(body.decode()))
        if form["grant_type"] == "refresh_token":
            return granted if form["refresh_token"] == "1//a+b" else (400, '{"error": "invalid_grant"}')
        text, _, signed = form["assertion"].rpartition(".")
        claims = json.loads(base64.urlsafe_b64decode(text.split(".")[1] + "=="))
        is_signed = base64.urlsafe_b64decode(signed + "==") == openssl(
            "dgst", "-sha256", "-sign", key, data=text.encode()
        )
        return (
            granted
            if is_signed and (claims["iss"], claims["aud"]) == ("me@example", f"{store.url}/token")
            else (400, "")
        )

    def with_file(status=0, **fields):
        file.write_text(json.dumps(fields | {"token_uri": f"{store.url}/token"}))
        return plan("gs", status, GOOGLE_APPLICATION_CREDENTIALS=file)

    store.services = {
        "/token": grant,
        "/computeMetadata/v1/instance/service-accounts/default/token": lambda *_: granted,
    }
    with_file(type="service_account", client_email="me@example", private_key=key.read_text())
    with_file(type="authorized_user", client_id="a", client_secret="b", refresh_token="1//a+b")
    assert "expired or been revoked" in with_file(2, type="authorized_user", refresh_token="old")
    assert "must be a service account's JSON key" in with_file(2, type="external_account")
    assert "is not there" in plan("gs", 2, GOOGLE_APPLICATION_CREDENTIALS=json.dumps({"private_key": SECRET}))
    plan("gs", GCE_METADATA_HOST=store.url.removeprefix("http://"))
    assert "the daemon has no keys" in plan("gs", 2)
    store.bearer = "another"
    assert "refuses the keys" in plan("gs", 2, GCE_METADATA_HOST=store.url.removeprefix("http://"))


@pytest.mark.slow
def test_a_stores_certificate_is_verified(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    names = ["-subj", "/CN=store", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names)
    with MockStore((certificate, key)) as store:
        store.keys = {}
        plan = Bucket(store, tmp_path)
        assert "SSL_CERT_FILE" in plan(status=2)
        assert store.requests == []
        plan(AWS_CA_BUNDLE=certificate)
        plan("gs", SSL_CERT_FILE=certificate)
