"""The short form of soak.py."""

import pytest


@pytest.mark.full
def test_a_mixed_load_ends_with_nothing_lost():
    from soak import soak

    soak(seconds=60)
