"""These tests need PyTorch, timm and scikit-learn. scripts/test runs all but those marked `full`, which --peer adds."""

import pytest

pytest.register_assert_rewrite("exports", "twin")
