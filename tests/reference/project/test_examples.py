"""The programs in examples/, on a trained model."""

import re
import subprocess

from conftest import BUILD


def test_two_chats_each_keep_their_own_thread(real_model):
    result = subprocess.run(
        [BUILD / "examples" / "two_chats", real_model],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    said = {"A": "", "B": ""}
    for name, text in re.findall(r"\[([AB])\] (.*?)(?=\n\[[AB]\] |\Z)", result.stdout, re.DOTALL):
        said[name] += text
    # "And of Italy?" and "And the smallest?" make sense only with their own first turn.
    assert re.search("Paris.*Rome", said["A"], re.DOTALL)
    assert re.search("Jupiter.*smallest planet", said["B"], re.DOTALL)

    for name in said:
        turns = re.findall(rf"\({name}: (\d+) of (\d+) prompt tokens", result.stderr)
        (_, first_prompt), (second_cached, _) = turns
        assert int(second_cached) > int(first_prompt)
