"""What the stages of check_gpu.py share: the build, the models, the clock and the verdicts."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from synth_gguf import LOW_BIT_TYPES, MODELS, SHAPES, UNSCALED_DEVIATIONS, Shape, title, write_file

# One of each family, with real head sizes.
FAMILIES = {
    "llama": Shape("llama", 2, 256, 4, 1, 128, 512, 512),
    "qwen2": Shape("qwen2", 2, 256, 6, 1, 128, 256, 512),
    "qwen3": Shape("qwen3", 2, 256, 4, 2, 64, 256, 512),
    "phi3": Shape("phi3", 2, 192, 2, 2, 96, 256, 512),
    "mixtral": Shape("llama", 1, 256, 2, 1, 128, 256, 512, 4, 2),
    "qwen3-moe": Shape("qwen3moe", 1, 256, 2, 1, 128, 256, 512, 8, 2),
    "gemma3": Shape("gemma3", 6, 256, 2, 1, 256, 256, 512),
    "gemma4": Shape("gemma4", 6, 256, 2, 1, 256, 64, 512, 4, 2, 256),
    "qwen3.5": Shape("qwen35moe", 4, 256, 2, 1, 256, 256, 512, 4, 2, 256),
    "gpt-oss": Shape("gpt-oss", 2, 256, 8, 1, 64, 256, 512, 4, 2),
}
# What a rehearsal times in place of the real shapes.
TINY = {
    "tiny": Shape("qwen2", 1, 64, 2, 1, 32, 64, 288),
    "tiny-moe": Shape("qwen3moe", 1, 64, 2, 1, 32, 64, 288, 4, 2),
}
# For each of these types, a small model to verify and a real shape to time.
TYPES = {kind.name.lower(): kind for kind in [*LOW_BIT_TYPES, *UNSCALED_DEVIATIONS]}
VERIFIED_TYPES = {f"mixtral-{name}": (FAMILIES["mixtral"], kind) for name, kind in TYPES.items()}
TIMED_TYPES = {f"llama3-8b-{name}": (SHAPES["llama3-8b"], kind) for name, kind in TYPES.items()}
LARGE = MODELS | TIMED_TYPES
GENERATED = LARGE | VERIFIED_TYPES | {name: (s, None) for name, s in (FAMILIES | TINY).items()}
SPARE_BYTES = 2**30  # that a new model leaves free, if deleting others can see to it
INCONCLUSIVE = 3  # the exit status of `lathe verify` when it cannot judge the logits

Settings = dict[str, str]


class RunError(Exception):
    """A program failed or ran out of time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Rig:
    build: Path
    models: Path
    llama_cpp: Path | None
    rounds: int
    rehearsal: bool
    only: list[str]  # if any, keeps the rows, cases and variants whose names contain one
    deadline: float = 0  # of the stage in hand
    faults: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)
    bandwidth: float = 0  # bytes a second, once measured

    @property
    def suite_target(self) -> str:
        return "shim" if self.rehearsal else "gpu"

    def keeps(self, name: str) -> bool:
        return not self.only or any(text in name for text in self.only)

    def chosen(self, names: Iterable[str]) -> list[str]:
        kept = [name for name in names if self.keeps(name)]
        if not kept:
            self.omit(f"a stage in which no name has {' or '.join(self.only)}")
        return kept

    def ours(
        self, program: str, settings: Settings | None = None, under: Sequence[object] = ()
    ) -> list[object]:
        """The start of a command for a program of the build, which may bring its own libraries."""
        variables = dict(settings or {})
        if (self.build / "lib").is_dir():
            folders = [str(self.build / "lib"), os.environ.get("LD_LIBRARY_PATH")]
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        if self.rehearsal:
            variables["LATHE_CUDA_PLUGIN"] = str(self.build / "liblathe-cuda-shim.so")
        words = [f"{name}={value}" for name, value in variables.items()]
        return ["env", *words, *under, self.build / program]

    def run(self, *command: object) -> subprocess.CompletedProcess[str]:
        words = [str(word) for word in command]
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise RunError("the stage ran out of time: use --only or --minutes")
        try:
            result = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(str(error)) from error
        if result.returncode:
            output = f"{result.stdout[-1000:]}{result.stderr[-2000:]}"
            message = f"{' '.join(words)} ended with status {result.returncode}:\n{output}"
            raise RunError(message, result.returncode)
        return result

    def check(self, name: str, *command: object) -> bool:
        start = time.monotonic()
        try:
            self.run(*command)
        except RunError as error:
            self.fail(name, error)
            return False
        print(f"passed: {name} ({time.monotonic() - start:.0f} s)", flush=True)
        return True

    def verify(self, name: str, *command: object) -> bool:
        """Runs `lathe verify`. False if it is inconclusive, which is noted; a fault raises."""
        try:
            self.run(*command)
        except RunError as error:
            if error.status != INCONCLUSIVE:
                raise
            self.omit(f"the logits' check of {name}: it is inconclusive, though every op agrees")
            return False
        return True

    def fail(self, name: str, reason: object) -> None:
        self.faults.append(name)
        print(f"FAILED: {name}: {reason}", flush=True)

    def omit(self, what: str) -> None:
        self.omissions.append(what)
        print(f"not run: {what}", flush=True)

    def verdict(self, name: str, is_met: bool) -> str:
        if not is_met:
            self.misses.append(name)
        return "met" if is_met else "MISSED"

    def model(self, name: str) -> Path:
        """Writes the file unless it is there, which may delete one that was returned before."""
        if self.rehearsal and name in LARGE:
            name = "tiny-moe" if LARGE[name][0].experts else "tiny"
        path = self.models / f"{name}.gguf"
        if not path.exists():
            self.models.mkdir(parents=True, exist_ok=True)
            shape, only_type = GENERATED[name]
            write_file(str(path), name, shape, only_type, self.make_room)
        return path

    def make_room(self, size: int) -> None:
        """The largest go first, as the small ones are used again and again."""
        paths = [self.models / f"{name}.gguf" for name in LARGE]
        for path in sorted(filter(is_generated, paths), key=lambda path: -path.stat().st_size):
            if shutil.disk_usage(self.models).free >= size + SPARE_BYTES:
                return
            path.unlink()


def is_generated(path: Path) -> bool:
    """A trained model may have the same file name."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return title(path.stem).encode() in file.read(256)


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
