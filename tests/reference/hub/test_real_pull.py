"""A pull from the real Hugging Face hub."""

from conftest import REAL_MODEL


def test_the_real_hub(lathe, tmp_path):
    """As a new user would, with nothing cached."""
    env = {"LATHE_HOME": str(tmp_path / "store"), "HF_HUB_CACHE": str(tmp_path / "cache")}
    assert lathe("pull", REAL_MODEL, env=env).stdout == f"pulled {REAL_MODEL}\n"
    question = ["What is the capital of France?", "--temperature", 0, "-n", 8, "--threads", 1]
    assert "Paris" in lathe("run", REAL_MODEL, *question, env=env).stdout
    lathe("rm", REAL_MODEL, env=env)
