"""bench/check_metal.py, on stand-ins for the programs that it runs."""

import json
import sys

import pytest
from conftest import ROOT
from test_setup import run, write_script

RATES = [{"test": test, "tokens_per_second": 12.5} for test in ("prompt", "generate")]


@pytest.mark.parametrize(
    ("status", "verdict", "is_timed"),
    [(0, "agrees with", True), (3, "is inconclusive against", True), (1, "", False)],
)
def test_only_a_fault_stops_it(tmp_path, status, verdict, is_timed):
    write_script(tmp_path / "tests/test_backends", "true")
    verify = f"""echo '{{"device": "mlx"}}'; exit {status}"""
    write_script(
        tmp_path / "lathe", f"[ $1 = bench ] || {{ {verify}; }}; echo '{json.dumps(RATES)}'"
    )
    script = ROOT / "bench/check_metal.py"
    result = run(sys.executable, script, "--build", tmp_path, ".", cwd=tmp_path, env={"PATH": "."})
    assert (result.returncode == 0) == is_timed, result.stderr
    assert (f"{verdict} the reference on mlx" in result.stdout) == is_timed
    assert ("| lathe on MLX | 12.5 | 12.5 |" in result.stdout) == is_timed
