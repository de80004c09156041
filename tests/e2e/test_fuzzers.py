"""A short, seeded run of each target that scripts/fuzz runs for minutes."""

import subprocess
import sys

import pytest

from harness import BUILD, ROOT, TIMEOUT

FUZZ = ROOT / "tests/fuzz"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    subprocess.run([sys.executable, FUZZ / "seeds.py", folder], check=True)
    return folder


@pytest.mark.parametrize("name", sorted(path.stem.removesuffix("_fuzzer") for path in FUZZ.glob("*_fuzzer.cpp")))
def test_a_parser_accepts_or_refuses_mutated_files_and_does_nothing_else(corpus, name):
    command = [BUILD / f"tests/bin/{name}_smoke", corpus / name, "1000"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT, check=False)
    assert result.returncode == 0, f"the input is {corpus / name}/last\n{result.stderr}"
    accepted, refused = map(int, result.stdout.split())
    assert accepted > 0
    assert refused > 0
