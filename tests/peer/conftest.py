"""These tests need PyTorch, timm and scikit-learn. scripts/test runs all but those marked `full`, which --peer adds."""

import pytest

import traind
from harness import Daemon

pytest.register_assert_rewrite("exports", "twin")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield traind.Client(state_dir=daemon.ctl.state)
