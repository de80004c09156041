"""These tests need PyTorch, timm and scikit-learn. scripts/test runs all but those marked `full`, which --peer adds."""

import pytest

import traind
from harness import Daemon

pytest.register_assert_rewrite("exports", "twin")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture
def client(daemon):
    return traind.Client(state_dir=daemon.ctl.state)
