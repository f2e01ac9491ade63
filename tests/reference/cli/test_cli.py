"""The commands as a user meets them, on tiny models whose every reply depends on its prompt."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import numpy as np
import pexpect
import pytest
from byte_models import CHATML, SCRIPT_TEXT, write_model
from conftest import BUILD, one_line
from serving import PATIENCE
from tiny_folder import folder_weights, write_folder
from tokenizers import Tokenizer

COMMANDS = [
    "run",
    "serve",
    "pull",
    "list",
    "rm",
    "create",
    "cp",
    "show",
    "ps",
    "stop",
    "inspect",
    "convert",
    "tokenize",
    "template",
    "embed",
    "rerank",
    "perplexity",
    "verify",
    "bench",
]
GREEDY = ["--temperature", "0", "-n", "12", "--threads", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cli") / "tiny modèle.gguf")


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cli") / "scripted.gguf", scripted=True)


@pytest.fixture(scope="module")
def reply_to(lathe, model):
    """The reply to a conversation that is written out by hand, with no template."""

    def reply(*turns, system=None):
        messages = [("system", system)] if system else []
        messages += [("assistant" if i % 2 else "user", text) for i, text in enumerate(turns)]
        prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages)
        return lathe("run", model, "--raw", prompt + "<|im_start|>assistant\n", *GREEDY).stdout

    return reply


# ---- Usage ----


def test_help_and_version(lathe):
    assert re.fullmatch(r"lathe \d+\.\d+\.\d+\n", lathe("--version").stdout)
    overview = lathe("--help").stdout
    assert lathe(status=2).stderr == overview
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert lathe(command, "--help").stdout.startswith(f"Usage: lathe {command} ")
    assert lathe("help", "run").stdout == lathe("run", "-h").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("walk", "walk"),
        ("run", "MODEL"),
        ("run m why is", '"is"'),
        ("run m --colour", "--colour"),
        ("run m -x", "-x"),
        ("run m --seed", "--seed needs a value"),
        ("run m --raw=1", "--raw takes no value"),
        ("run m -n 1.5", "1.5"),
        ("run m --temperature nan", "--temperature"),
        ("run m --top-p 2", "--top-p"),
        ("run m --threads 0", "--threads"),
        ("run m --context 99999999", "--context"),
        ("run m --device tpu", "tpu"),
        ("run m --kv-type q3", "q3"),
        ("run m --raw --system s", "--system"),
        ("run m --reasoning-effort most", 'low, medium or high, not "most"'),
        ("convert m out.gguf --type q3", "--type"),
        ("bench m --batch 1,,8", "--batch"),
        ("bench m --batch 1,0", "--batch"),
        ("rm", "NAME..."),
        ("serve" + " m" * 100, "at most"),
        ("perplexity m", "FILE"),
        ("list all", "all"),
    ],
)
def test_wrong_usage(lathe, arguments, cause):
    message = one_line(lathe(*arguments.split(), status=2))
    assert cause in message and "--help" in message


def test_a_script_saved_with_crlf(lathe, model):
    assert "CRLF" in lathe("inspect", f"{model}\r", status=1).stderr
    assert "CRLF" in lathe("inspect", model, "--json\r", status=2).stderr


# ---- One answer ----


def test_the_answer_and_its_timings_go_to_different_streams(lathe, scripted):
    result = lathe("run", scripted, "Count", "--threads", 1)
    assert result.stdout == SCRIPT_TEXT + "\n"
    assert re.fullmatch(
        r"\[prompt: \d+ tokens.*reply: \d+ tokens, [\d.]+ tokens/s\]\n", result.stderr
    )
    assert lathe("run", scripted, "Count", "--raw", "--threads", 1).stdout == SCRIPT_TEXT
    stopped = lathe("run", scripted, "Count", "--stop", "never", "--stop", "6, 7", "--threads", 1)
    assert stopped.stdout == " 4, 5, \n"


def test_prompt_piped_input_and_system(lathe, model, reply_to):
    def answer(*arguments, stdin=""):
        return lathe("run", model, *GREEDY, *arguments, stdin=stdin).stdout.removesuffix("\n")

    text = 'Say "é" \\ 中'
    assert answer(text) == answer(stdin=text) == answer(stdin="\ufeff" + text) == reply_to(text)
    assert answer("Why?", stdin="a\r\nb\n") == reply_to("a\r\nb\n\nWhy?") != reply_to("Why?")
    assert answer("Hi", "--system", "Be brief") == reply_to("Hi", system="Be brief")
    assert answer("\ufeffHi", "--system", "\ufeffBe brief") == reply_to("Hi", system="Be brief")
    assert answer("--", "-1 + 2") == reply_to("-1 + 2")
    assert "empty" in one_line(lathe("run", model, status=2))


@pytest.mark.parametrize("redirection", ["0>/dev/null", "<&-"], ids=["nohup", "closed"])
def test_an_unreadable_standard_input_is_no_input(model, reply_to, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", BUILD / "lathe", "run", model, "Hi"]
    result = subprocess.run([*command, *GREEDY], capture_output=True, check=True)
    assert result.stdout.decode().removesuffix("\n") == reply_to("Hi")


@pytest.mark.parametrize(
    ("flag", "text"), [("--system", b"\xe9"), ("--stop", b"\xe9"), ("--stop", b"")]
)
def test_a_bad_text_option_is_named_before_any_load(lathe, flag, text):
    assert flag in one_line(lathe("run", "./gone.gguf", "Hi", flag, os.fsdecode(text), status=1))


def test_sampling_flags(lathe, model):
    def answer(*flags):
        return lathe("run", model, "Hi", "-n", 60, "--threads", 1, *flags).stdout

    greedy, warm = answer("--temperature", 0), ["--temperature", 2, "--seed"]
    assert greedy != answer(*warm, 1) == answer(*warm, 1) != answer(*warm, 2)
    for narrow in [("--top-k", 1), ("--top-p", 0.001), ("--min-p", 1)]:
        assert answer(*warm, 1, *narrow) == greedy
    for penalty in ["--repeat-penalty", "--presence-penalty", "--frequency-penalty"]:
        assert answer("--temperature", 0, penalty, 2) != greedy
    assert answer("--temperature", 0, "--repeat-penalty", 2, "--repeat-window", 0) == greedy


def test_no_think_and_a_template_of_ones_own(lathe, model, tmp_path):
    template = tmp_path / "think.jinja"
    template.write_text(
        "\ufeff{{ messages[0].content }} {{ 'quick' if enable_thinking is false else 'slow' }}"
    )
    for flags, prompt in [([], "Hi slow"), (["--no-think"], "Hi quick")]:
        answer = lathe("run", model, "Hi", "--chat-template", template, *flags, *GREEDY).stdout
        assert answer == lathe("run", model, "--raw", prompt, *GREEDY).stdout + "\n"


def test_a_reply_that_fills_the_context_says_so(lathe, model):
    assert "64 tokens is full" in lathe("run", model, "Hi", "--context", 64, "--threads", 1).stderr


def test_output_that_cannot_be_written_fails(model):
    with open(model, "rb") as read_only:
        command = [BUILD / "lathe", "run", model, "Hi", "--threads", "1"]
        result = subprocess.run(
            command, input=b"", stdout=read_only, stderr=subprocess.PIPE, check=False
        )
    assert result.returncode == 1 and b"cannot write the output" in result.stderr


# ---- The chat ----


@contextmanager
def chat(model, *flags):
    """Yields the terminal, at the prompt. In the "C" locale, as in a container."""
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull}
    arguments = ["run", str(model), *flags]
    with pexpect.spawn(
        str(BUILD / "lathe"), arguments, env=env, encoding="utf-8", timeout=PATIENCE
    ) as terminal:
        terminal.delaybeforesend = None
        wait_for_prompt(terminal)
        yield terminal
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def wait_for_prompt(terminal):
    """Returns the lines that came before it."""
    terminal.expect_exact("\x1b[?2004h>>> ")
    output = terminal.before.split("\x1b[?2004l")[-1]
    terminal.waitnoecho()
    return output.strip("\r\n").split("\r\n")


def say(terminal, keys):
    terminal.send(keys + "\r")
    return wait_for_prompt(terminal)


def test_a_chat_remembers_and_edits(model, reply_to):
    with chat(model, *GREEDY) as terminal:
        [first] = say(terminal, "llo 中x\x7f\x01Hé")  # Backspace, then Ctrl-A
        assert first == reply_to("Héllo 中")
        assert say(terminal, "\x1b[A") == [reply_to("Héllo 中", first, "Héllo 中")]  # Up
        say(terminal, "/clear")
        assert say(terminal, "\x1b[200~a\r\tb\x1b[201~") == [reply_to("a\n\tb")]  # a paste
        assert "no command /claer" in say(terminal, "/claer")[0]
        say(terminal, "/clear ")
        assert say(terminal, "one\\\rtwo") == [reply_to("one\ntwo")]


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(model, tmp_path):
    template = tmp_path / "report.jinja"
    template.write_text(
        "{% if messages | length > 1 %}{{ raise_exception(messages[0].content ~ '/' ~ "
        "messages[1].content[:8] ~ '/' ~ messages[2].content) }}{% endif %}"
        "{{ messages[0].content }}"
    )
    with chat(model, *GREEDY, "-n", "-1", "--chat-template", str(template)) as terminal:
        terminal.send("first\r")
        terminal.expect(r"\x1b\[\?2004l(.{8})")
        start = terminal.match[1]
        terminal.sendintr()
        assert "is full" not in "".join(wait_for_prompt(terminal))
        terminal.send("discarded")
        terminal.expect("discarded")
        while terminal.expect_exact([">>> ", pexpect.TIMEOUT], timeout=0.3):
            terminal.sendintr()  # lost if it comes between two of libedit's reads
        terminal.waitnoecho()
        assert f"first/{start}/second" in say(terminal, "second")[0]


def test_a_full_context_drops_the_oldest_turns(model, reply_to):
    one, two, three = (letter * 30 for letter in "abc")
    with chat(model, *GREEDY, "--context", "180", "--system", "S") as terminal:
        say(terminal, one)
        [second] = say(terminal, two)
        [refusal] = say(terminal, "x" * 200)
        assert "180" in refusal and "dropped" not in refusal
        notice, third = say(terminal, three)
        assert "dropped the oldest 1 turn" in notice
        assert third == reply_to(two, second, three, system="S")


# ---- The other commands ----


def test_tokenize_needs_only_the_tokenizer(lathe, tmp_path):
    write_folder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in ["", "a\0b\r\n 😀<|im_end|>\n"]:
        assert (
            json.loads(lathe("tokenize", tmp_path, stdin=text).stdout) == reference.encode(text).ids
        )
    assert len(json.loads(lathe("tokenize", tmp_path, "--plain", stdin="<|im_end|>").stdout)) == 10


def test_template(lathe, model, tmp_path):
    variables = {"messages": [{"role": "user", "content": "é"}], "add_generation_prompt": True}
    source = tmp_path / "chat ml.jinja"
    source.write_text(CHATML)
    for argument in [model, source]:
        prompt = lathe("template", argument, stdin=json.dumps(variables)).stdout
        assert prompt == "<|im_start|>user\né<|im_end|>\n<|im_start|>assistant\n"
    assert "JSON" in one_line(lathe("template", source, stdin="{", status=1))
    assert "gone.jinja" in one_line(lathe("template", "gone.jinja", stdin="{}", status=1))


def test_inspect(lathe, model):
    report = json.loads(lathe("inspect", model, "--json").stdout)
    assert (report["family"], report["layers"], report["width"]) == ("llama", 2, 64)
    text = lathe("inspect", model, "--plan", "--threads", 1).stdout
    for line in ["family +llama", "layers +2", "context +65536", "types +F32", r"1 +attention"]:
        assert re.search(line, text)


def test_verify(lathe, model):
    flags = ["--device", "cpu", "--threads", 1, "--prompt", "Twelve bytes"]
    assert (
        "agrees with the plain CPU path over 12 positions" in lathe("verify", model, *flags).stdout
    )
    assert json.loads(lathe("verify", model, *flags, "--json").stdout)["agree"] is True


@pytest.mark.parametrize("depth", [0, 100])
def test_bench(lathe, scripted, depth):
    """The scripted model would stop after a few tokens, if it were allowed to."""
    flags = ["--prompt", 20, "--generate", 40, "--batch", "1,3", "--depth", depth, "--repeat", 2]
    rows = json.loads(lathe("bench", scripted, *flags, "--threads", 1, "--json").stdout)
    assert [(row["test"], row["tokens"], row["batch"], row["depth"]) for row in rows] == [
        (test, tokens, batch, depth)
        for batch in [1, 3]
        for test, tokens in [("prompt", 20), ("generate", 40)]
    ]
    for row in rows:
        assert row["slowest"] > 0 and ("bytes_per_second" in row) == (row["test"] == "generate")
        assert row["tokens_per_second"] == pytest.approx(
            (row["slowest"] + row["fastest"]) / 2, 1e-3
        )


def test_bench_skips_a_test_and_refuses_one_too_long(lathe, model):
    table = lathe("bench", model, "--prompt", 0, "--generate", 4, "--threads", 1).stdout
    assert [line.split()[0] for line in table.splitlines()] == ["test", "generate"]
    assert "holds 64" in lathe("bench", model, "--context", 64, "--threads", 1, status=1).stderr


# ---- Bad input ----


def refusal(lathe, path, *arguments):
    return one_line(lathe("run", path, "Hi", *GREEDY, *arguments, status=1))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1000], "cut short|truncated"),
        (lambda data: data[:200], "cut short|truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"JUNK" + data[4:], "GGUF"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged|corrupt|cut short"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "blk.1.ffn_up"),
        (lambda data: data.replace(b"llama", b"llamb"), "llamb"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
    ],
)
def test_a_bad_gguf_file(lathe, model, tmp_path, damage, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(model.read_bytes()))
    message = refusal(lathe, path)
    assert "bad.gguf" in message and re.search(cause, message.replace(str(path), ""))


def test_a_bad_folder(lathe, tmp_path):
    assert "no .safetensors or .gguf" in refusal(lathe, tmp_path)
    write_folder(tmp_path, intermediate_size=128)
    assert re.search("mlp.*128", refusal(lathe, tmp_path))
    write_folder(tmp_path, model_type="mamba9", architectures=["Mamba9"])
    assert "mamba9" in refusal(lathe, tmp_path)
    weights = folder_weights()
    write_folder(tmp_path, weights | {"model.norm.weight": np.ones(64, np.int64)})
    assert "I64" in refusal(lathe, tmp_path)
    del weights["model.norm.weight"]
    write_folder(tmp_path, weights)
    assert "model.norm.weight" in refusal(lathe, tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "LFS" in refusal(lathe, tmp_path)
    write_folder(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert "--raw" in refusal(lathe, tmp_path)


def test_bad_text(lathe, model, tmp_path):
    message = one_line(lathe("run", model, "--raw", "x" * 100, "--context", 64, status=1))
    assert "100" in message and "64" in message
    assert "not UTF-8" in one_line(lathe("run", model, stdin="hé".encode("utf-16"), status=1))
    assert "line 2" in one_line(lathe("perplexity", model, "-", stdin=b"a\n\xe9\n", status=1))
    assert "too short" in one_line(lathe("perplexity", model, "-", stdin="a", status=1))
    assert "gone.txt" in one_line(lathe("perplexity", model, tmp_path / "gone.txt", status=1))
    assert "directory" in one_line(lathe("perplexity", model, tmp_path, status=1))
