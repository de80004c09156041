"""What is installed, packaged and deployed. The slow tests need root, and build the last commit or the working tree."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Daemon, environment, light_job, state_of
from test_access import make_identity

BUILD_TIMEOUT = 3600
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to make a Debian system")


def run(*command, **options):
    options = {"stdout": subprocess.PIPE, "env": environment(), "timeout": BUILD_TIMEOUT} | options
    return (subprocess.run(command, text=True, check=True, **options).stdout or "").strip()


def assert_trains(*trainctl, **options):
    job = json.loads(run(*trainctl, "run", "-", "--json", input=json.dumps(light_job()), **options))
    assert (state_of(job), job["step"]) == ("SUCCEEDED", 4)


def test_an_installation_runs_from_any_prefix(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert_trains(prefix / "bin/trainctl", "--state-dir", "state", cwd=tmp_path)

    assert json.loads((prefix / "share/traind/job.schema.json").read_text())["properties"]["model"]
    run("bash", "-c", f"source {prefix}/share/bash-completion/completions/trainctl && complete -p trainctl")
    for module in (ROOT / "build/lib").glob("libtraind-*.so"):
        name = module.stem.removeprefix("libtraind-")
        command = [prefix / "bin/traind-worker", "--selftest", f"{name}:99"]
        assert "was not built" not in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_manifests_daemon_and_probes_speak_only_tls(tmp_path):
    manifest = (ROOT / "deploy/kubernetes.yaml").read_text()
    assert re.findall(r"httpGet: .*scheme: (\w+)", manifest) == ["HTTPS"] * manifest.count("Probe:")
    mounted = re.search(r"name: tls, mountPath: ([^,]+)", manifest)[1]
    certificate, _ = make_identity(tmp_path, "tls")  # These are the names of a TLS secret's files.
    arguments = re.search(r"args: \[(.*)\]", manifest)[1].replace(" /data,", " ., ").replace(mounted, ".")
    with Daemon(tmp_path, *arguments.replace(",", " ").split(), started_in=tmp_path) as daemon:
        assert "both over TLS" in daemon.log()
        assert daemon.ctl.json("list", "--address", daemon.grpc, "--tls-ca", certificate)["jobs"] == []


@pytest.mark.slow
def test_the_unit_and_the_manifest_are_valid(tmp_path):
    run(Path(sys.executable).with_name("kubernetes-validate"), "--strict", ROOT / "deploy/kubernetes.yaml")
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = (ROOT / "deploy/traind.service").read_text().replace("ExecStart=", f"ExecStart={ROOT}/build/bin/")
    (tmp_path / "traind.service").write_text(unit)
    assert run("systemd-analyze", "verify", tmp_path / "traind.service", stderr=subprocess.STDOUT) == ""


@pytest.mark.slow
def test_a_clone_builds_trains_and_needs_no_build_folder_once_packaged(tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", "--quiet", ROOT.as_uri(), clone)
    package = Path(run(clone / "scripts/package", env=environment(CCACHE_BASEDIR=str(clone))))
    assert_trains(clone / "build/bin/trainctl", "--state-dir", "state", cwd=tmp_path)

    assert not re.search("cuda|cudnn|hip|nvidia", run("dpkg-deb", "--field", package, "Depends"))
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    shutil.rmtree(clone)
    assert_trains(tmp_path / "root/usr/bin/trainctl", "--state-dir", "state", cwd=tmp_path)


@pytest.fixture
def buildah(tmp_path):
    """buildah with a store of its own, in which `debian` is a bare Debian 12 from this machine's package sources."""
    command = ["buildah", "--root", tmp_path / "images", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
    sources = [*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt").glob("sources.list.d/debian.sources")]
    # With this machine's C library, the compiler's cache holds for the image too.
    libc = run("dpkg-query", "--show", "--showformat=${Version}", "libc6")
    (tmp_path / "libc").write_text(f"Package: src:glibc\nPin: version {libc}\nPin-Priority: 1000\n")
    pin = f'--setup-hook=mkdir -p "$1/etc/apt/preferences.d" && cp {tmp_path}/libc "$1/etc/apt/preferences.d"'
    run("mmdebstrap", "--variant=apt", pin, "bookworm", tmp_path / "debian.tar", *sources)
    container = run(*command, "from", "scratch")
    run(*command, "add", container, tmp_path / "debian.tar", "/")
    run(*command, "commit", "--rm", container, "localhost/debian")
    yield command
    shutil.rmtree(tmp_path / "images")


@pytest.mark.slow
@needs_root
def test_the_image_installs_the_package_and_trains_as_its_own_user(buildah):
    cache = run("ccache", "--get-config", "cache_dir")
    options = ["--isolation", "chroot", "--pull-never", "--format", "docker", "--volume", f"{cache}:/ccache"]
    options += ["--build-arg", "BASE=localhost/debian", "--build-arg", "CCACHE_DIR=/ccache"]
    run(*buildah, "build", *options, "--file", "deploy/Dockerfile", "--tag", "traind", ".", cwd=ROOT, stdout=None)

    # buildah runs neither an image's entry point nor its health check, so a shell does.
    config = json.loads(run(*buildah, "inspect", "traind"))["Docker"]["config"]
    inside = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    inside += [*buildah, "run", "--isolation", "chroot", run(*buildah, "from", "--pull-never", "traind"), "--"]
    script = f"""
        test "$(id -un)" = traind
        test ! -e /usr/bin/g++
        {shlex.join(config["Entrypoint"])} </dev/null & trap 'kill $! && wait $!' EXIT
        until {shlex.join(config["Healthcheck"]["Test"][1:])} >/dev/null; do kill -0 $!; sleep 0.1; done
        trainctl "$@"
        test -O /var/lib/traind/traind.db
    """
    assert_trains(*inside, "sh", "-ec", script, "sh")
    assert list(config["Volumes"]) == ["/var/lib/traind"]
