"""Runs every check on the builds that `make test` has made, and ends with one line of totals."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from processes import execute, execute_pytest, kill_group, running_groups

LINT_CHECKS = ["clang-format", "clang-tidy", "ruff", "ruff-format", "mypy", "layers"]
REFERENCE_TESTS = Path("tests/reference")
# The pytest files that also run on a sanitized build.
LOADS_LIBRARY = ["test_chat_prompt.py", "test_replies.py", "test_tokenizer.py"]
ASAN_TESTS = [
    "test_cli*.py",
    "test_hub*.py",
    "test_bad_models.py",
    "test_hostile_models.py",
    "test_apr_files.py",
    "test_fuzz.py",
    *LOADS_LIBRARY,
]
TSAN_TESTS = ["test_server*.py"]
# Those of the server here are about what a dialect says, and add no new use of threads.
SANITIZED_ONLY_IF_FULL = {"test_replies.py"} | {
    f"test_server_{name}.py"
    for name in ("calls", "clients", "fields", "history", "lenience", "long_chats", "text")
}
NEEDS_ASAN = {"test_fuzz.py"}
NEEDS_TORCH = {"test_server_numbers.py"}
TSAN_ONLY_IF_FULL = {"test_checkpoints", "test_jinja", "test_scale", "test_speculation"}
# What their long forms add runs on one thread, where ThreadSanitizer has nothing to find.
TSAN_IN_USUAL_FORM = {"test_jinja", "test_scheduler"}
CMOCKA_TEST = re.compile(
    r"^\[ RUN      \] (.+?)\n(.*?)\[ +(OK|FAILED|SKIPPED|ERROR) +\] \1$", re.DOTALL | re.MULTILINE
)


@dataclass
class Result:
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)
    output: str = ""

    def totals(self) -> str:
        return (
            f"{self.passed} passed, {len(self.failures)} failed, {len(self.skip_reasons)} skipped"
        )


Stage = tuple[str, Callable[[], Result]]


def without_address_randomisation(command: list[str]) -> list[str]:
    """Sanitizers before GCC 14 crash at start on kernels that randomise 32 bits of an address."""
    is_allowed = shutil.which("setarch") and execute(["setarch", "-R", "true"], {})[0] == 0
    return ["setarch", "-R", *command] if is_allowed else command


def execute_on(build: str, command: list[str]) -> tuple[int, str]:
    """A sanitizer's report fails the command, even from a process whose status nobody reads."""
    with tempfile.TemporaryDirectory() as reports:
        # A sanitizer's usual status is 1, which tests of bad input expect.
        options = f"exitcode=99:halt_on_error=1:print_stacktrace=1:log_path={reports}/report"
        environment = {f"{name}_OPTIONS": options for name in ("ASAN", "UBSAN", "TSAN")}
        if build.endswith(("-asan", "-tsan")):
            command = without_address_randomisation(command)
        status, output = execute(command, environment | {"LATHE_BUILD": build})
        reported = "".join(path.read_text(errors="replace") for path in Path(reports).iterdir())
    return status or int("SUMMARY" in reported), output + reported


def with_status(result: Result, status: int) -> Result:
    if not result.failures and status != 0:
        result.failures.append(f"exit status {status}")
    if not (result.passed or result.failures or result.skip_reasons):
        result.failures.append("no test ran")
    return result


def run_lint(check: str, jobs: int) -> Result:
    command = ["nice", "make", "--silent", "--keep-going", f"--jobs={jobs}", f"check-{check}"]
    status, output = execute(command, {})
    return with_status(Result(passed=int(status == 0), output=output), status)


def run_unit_tests(build: str, *command: str) -> Result:
    status, output = execute_on(build, list(command))
    result = Result(output=output)
    for name, printed, verdict in CMOCKA_TEST.findall(output):
        if verdict == "OK":
            result.passed += 1
        elif verdict == "SKIPPED":
            result.skip_reasons.append(" ".join(printed.split()) or f"{name} gave no reason")
        else:
            result.failures.append(name)
    return with_status(result, status)


def run_on_arm64(build: str, test: str, *arguments: str) -> Result:
    program = Path(build, "emulated", test)
    if not (program.exists() and shutil.which("qemu-aarch64")):
        return Result(skip_reasons=["needs Debian's ARM64 cross-compiler and qemu-user"])
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    return run_unit_tests(build, "env", "LATHE_TEST_SHORT=1", *emulator, str(program), *arguments)


def with_asan_runtime(command: list[str]) -> list[str]:
    """Lets Python load a sanitized library. Leaks go unchecked, as the interpreter has its own."""
    compiler = os.environ.get("CC", "cc").split()
    on_macos = sys.platform == "darwin"
    names = ["libclang_rt.asan_osx_dynamic.dylib"] if on_macos else ["libasan.so", "libstdc++.so"]
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in names
    ]
    # conda-forge's packages need the newer C++ library that they come with.
    if (own := Path(sys.prefix, "lib/libstdc++.so.6")).exists():
        runtimes[-1] = str(own)
    preload = "DYLD_INSERT_LIBRARIES" if on_macos else "LD_PRELOAD"
    return ["env", f"{preload}={':'.join(runtimes)}", "LSAN_OPTIONS=detect_leaks=0", *command]


def run_pytest(build: str, path: Path, full: bool) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        arguments = ["-q", "-p", "no:cacheprovider", str(path), "--tb=short"]
        arguments += [f"--junitxml={report}", f"--basetemp={folder}/files"]
        arguments += [] if full else ["-m", "not full"]
        command = [sys.executable, "-m", "pytest", *arguments]
        if not build.endswith(("-asan", "-tsan")):
            status, output = execute_pytest(arguments, {"LATHE_BUILD": build})
        elif build.endswith("-asan") and path.name in LOADS_LIBRARY:
            status, output = execute_on(build, with_asan_runtime(command))
        else:
            status, output = execute_on(build, command)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    result = Result(output=output)
    for case in cases:
        if case.find("failure") is not None or case.find("error") is not None:
            result.failures.append(case.attrib["name"])
        elif (skip := case.find("skipped")) is not None:
            result.skip_reasons.append(skip.attrib["message"])
        else:
            result.passed += 1
    has_only_long_forms = not cases and "deselected" in output
    return result if has_only_long_forms else with_status(result, status)


def unit_stages(build: str, full: bool) -> Iterator[Stage]:
    for source in sorted(Path("tests/unit").rglob("test_*.c")):
        for each in (build, f"{build}-asan", f"{build}-tsan"):
            program = Path(each, "tests", source.stem)
            if each.endswith("-tsan") and not full and source.stem in TSAN_ONLY_IF_FULL:
                continue
            # mk/test.mk builds only the threaded ones under ThreadSanitizer.
            if each.endswith("-tsan") and not program.exists():
                continue
            is_usual = each.endswith("-tsan") and source.stem in TSAN_IN_USUAL_FORM
            form = ["env", "-u", "LATHE_TEST_FULL"] if is_usual else []
            yield str(program), partial(run_unit_tests, each, *form, str(program))
    on_mlx = ["env", *([] if full else ["LATHE_TEST_SHORT=1"]), f"{build}/tests/test_backends"]
    yield "test_backends on MLX", partial(run_unit_tests, build, *on_mlx, "mlx")
    # i8mm's kernels are NEON's, but for steps of many tokens.
    on_arm64 = [["test_backends", "neon", "i8mm"], ["test_cpu_extremes"]]
    for test, *arguments in on_arm64 if full else [["test_backends", "i8mm"]]:
        yield f"{test} on ARM64", partial(run_on_arm64, f"{build}-arm64", test, *arguments)


def pytest_stages(build: str, full: bool) -> Iterator[Stage]:
    selections = {build: ["test_*.py"], f"{build}-asan": ASAN_TESTS, f"{build}-tsan": TSAN_TESTS}
    for each, patterns in selections.items():
        for path in sorted(path for pattern in patterns for path in REFERENCE_TESTS.rglob(pattern)):
            if each != build and not full and path.name in SANITIZED_ONLY_IF_FULL:
                continue
            if path.name not in (NEEDS_ASAN if each == build else NEEDS_TORCH):
                yield f"{path.name} on {each}", partial(run_pytest, each, path, full)


def run_stage(stage: Stage) -> Result:
    name, run = stage
    start = time.monotonic()
    result = run()
    details = f"{result.output}\n" if result.failures else ""
    verdict = "FAIL" if result.failures else "ok"
    seconds = time.monotonic() - start
    print(f"{details}{verdict:4} {name} ({result.totals()}; {seconds:.0f} s)\n", end="", flush=True)
    result.failures = [f"{name}: {failure}" for failure in result.failures]
    return result


def summarise(results: list[Result]) -> int:
    total = Result(
        passed=sum(result.passed for result in results),
        failures=[failure for result in results for failure in result.failures],
        skip_reasons=[reason for result in results for reason in result.skip_reasons],
    )
    print()
    for reason, count in Counter(total.skip_reasons).items():
        print(f"Skipped ({count}): {reason}")
    for failure in total.failures:
        print(f"Failed: {failure}")
    print(total.totals())
    return 1 if total.failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="checks to run at once")
    parser.add_argument("--full", action="store_true", help="add the long forms")
    parser.add_argument("--lint-only", action="store_true")
    parser.add_argument("--only", default="", help="a pattern that stages' names must contain")
    options = parser.parse_args()
    if options.full:
        os.environ["LATHE_TEST_FULL"] = "1"
    # Tests find programs such as vllm-router beside the interpreter.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Each of these must also end the stages, which have process groups of their own. A shell's
    # background job ignores SIGINT, and nohup SIGHUP, and so would the programs that tests stop.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    # Stages share the cores, so the oracles' threads must not spin while they wait.
    os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}

    lint: list[Stage] = [(check, partial(run_lint, check, options.jobs)) for check in LINT_CHECKS]
    build = os.environ.get("BUILD", "build")
    tests = (
        []
        if options.lint_only
        else [*unit_stages(build, options.full), *pytest_stages(build, options.full)]
    )
    lint, tests = (
        [stage for stage in stages if re.search(options.only, stage[0])] for stages in (lint, tests)
    )
    if not lint + tests:
        parser.error(f"no stage's name contains {options.only}")
    # Tests keep between one and two cores busy each. Lint takes what they leave idle.
    with ThreadPoolExecutor(1) as linter, ThreadPoolExecutor(options.jobs // 2 + 1) as tester:
        batches = [linter.map(run_stage, lint), tester.map(run_stage, tests)]
        try:
            return summarise([result for batch in batches for result in batch])
        except KeyboardInterrupt:
            for pool in (linter, tester):
                pool.shutdown(wait=False, cancel_futures=True)
            for group in list(running_groups):
                kill_group(group)
            return 130


if __name__ == "__main__":
    sys.exit(main())
