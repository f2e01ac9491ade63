"""The conformance suite over the host shim, as each generation of GPU."""

import os
import re
import subprocess

import pytest
from conftest import BUILD

# Hopper, 90, is the shim's default, so the unit tests already run the whole suite as that.
CAPABILITIES = ["75", "86", "120"]
# Parts of the names of quick cases. They reach each product's kernels, attention and each design.
QUICK_CASES = ["products/", "dense/mixed_types", "options_and_awkward_sizes"]


def check_suite(capability, only, environment):
    result = subprocess.run(
        [BUILD / "tests/test_backends", "shim"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        env=environment | {"LATHE_SHIM_CAPABILITY": capability, "LATHE_TEST_ONLY": only},
    )
    assert result.returncode == 0, result.stdout
    assert re.search(r"\[  PASSED  \] [1-9]", result.stdout), result.stdout


@pytest.mark.parametrize("only", QUICK_CASES)
@pytest.mark.parametrize("capability", ["89"] if "LATHE_TEST_FULL" in os.environ else CAPABILITIES)
def test_quick_cases(capability, only):
    """The long form has these cases in the whole suite, for the capabilities that run that."""
    usual_form = {name: value for name, value in os.environ.items() if name != "LATHE_TEST_FULL"}
    check_suite(capability, only, usual_form)


@pytest.mark.full
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_whole_suite(capability):
    """8.9 has the kernels, the shared memory and the sums of 8.6."""
    check_suite(capability, "", os.environ)
