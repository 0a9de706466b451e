"""LLVM's command-line grammar: one or two dashes, `=value` or a separate value, and `@file`."""

import re
import shlex
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from bolt_py.cli.flags import BOOLEAN, FLAGS, Flag, Job
from bolt_py.errors import BadInputError, BoltError
from bolt_py.files import open_input
from bolt_py.options import compile_patterns

MAX_RESPONSE_FILES = 1000
MAX_TEXT_BYTES = 1 << 26
PERCENTAGE = re.compile(r"([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)%?")
_BY_NAME = {name: flag for flag in FLAGS for name in flag.names}


class UsageError(BoltError):
    """The command line makes no sense."""


@dataclass
class Arguments:
    """Flags go by their first name. Where one value is wanted, the last given counts."""

    files: list[Path] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)
    command: list[str] | None = None  # What follows `--`.

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def text(self, name: str, default: str = "") -> str:
        return self.values.get(name, [default])[-1]

    def switch(self, name: str, default: bool = False) -> bool:
        return self.text(name, str(int(default))) == "1"

    def number(self, name: str) -> int | None:
        return int(self.text(name)) if name in self else None

    def percentage(self, name: str) -> float | None:
        return float(self.text(name).removesuffix("%")) if name in self else None

    def path(self, name: str) -> Path | None:
        return Path(self.text(name)) if name in self else None

    def paths(self, name: str) -> list[Path]:
        return [Path(value) for value in self.values.get(name, [])]

    def required_path(self, name: str, what: str) -> Path:
        if name not in self:
            raise UsageError(f"-{name} is missing: name {what}")
        return Path(self.text(name))

    def patterns(self, name: str) -> tuple[str, ...]:
        patterns = tuple(filter(None, ",".join(self.values.get(name, [])).split(",")))
        try:
            compile_patterns(patterns)
        except BadInputError as error:
            raise UsageError(f"-{name}: {error}") from error
        files = self.paths(f"{name}-file")
        return patterns + tuple(pattern for path in files for pattern in _read_patterns(path))

    def only_functions(self) -> tuple[str, ...]:
        patterns = self.patterns("funcs")
        if "funcs-file" in self and not patterns:  # No pattern would mean every function.
            raise BadInputError(f"{self.text('funcs-file')}: the list names no function")
        return patterns

    def binary(self) -> Path:
        if len(self.files) != 1:
            found = ", ".join(map(str, self.files)) or "none"
            raise UsageError(f"one input binary is needed; found {found}")
        return self.files[0]

    def thread_count(self) -> int | None:
        return 1 if self.switch("no-threads") else self.number("thread-count") or None

    def without_effect(self, job: Job) -> list[str]:
        return [f"-{name}" for name in self.values if job not in _BY_NAME[name].jobs]


def parse_arguments(words: Sequence[str]) -> Arguments:
    arguments, rest, response_files = Arguments(), deque(words), 0
    while rest:
        word = rest.popleft()
        if word == "--":
            arguments.command = list(rest)
            break
        if word.startswith("@"):
            if (response_files := response_files + 1) > MAX_RESPONSE_FILES:
                raise UsageError(f"{word}: too many response files; does one name itself?")
            rest.extendleft(reversed(_read_response_file(Path(word[1:]))))
        elif word.startswith("-"):
            name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
            flag = _find_flag(name)
            value = _check_value(flag, name, value if equals else _separate_value(flag, rest))
            arguments.values.setdefault(flag.names[0], []).append(value)
        elif word:  # Clang's build passes an empty argument.
            arguments.files.append(Path(word))
    return arguments


def _find_flag(name: str) -> Flag:
    if name in _BY_NAME:
        return _BY_NAME[name]
    nearest = get_close_matches(name, _BY_NAME, 1)
    advice = f"did you mean -{nearest[0]}?" if nearest else "see --help"
    raise UsageError(f"unknown flag -{name}; {advice}")


def _separate_value(flag: Flag, rest: deque[str]) -> str:
    if flag.placeholder:
        return rest.popleft() if rest and rest[0] != "--" else ""
    has_level = rest and rest[0].isdigit() and rest[0] in (flag.choices or ())  # As in `-v 1`.
    return rest.popleft() if has_level else "1"


def _check_value(flag: Flag, name: str, value: str) -> str:
    if not value and flag.placeholder != "PATTERNS":
        raise UsageError(f"-{name} needs a value")
    if flag.placeholder == "N" and not re.fullmatch(r"[0-9]{1,18}", value):
        raise UsageError(f"-{name} takes a whole number, not '{value}'")
    if flag.placeholder == "PERCENT" and not PERCENTAGE.fullmatch(value):
        raise UsageError(f"-{name} takes a percentage of at least 0, such as 12.5; not '{value}'")
    choices = flag.choices or (None if flag.placeholder else BOOLEAN)
    if choices and value not in choices:
        listed = ", ".join(choice for choice in choices if choice == choice.lower())
        raise UsageError(f"-{name} takes one of {listed}; not '{value}'")
    return choices[value] if choices else value


def _read_response_file(path: Path) -> list[str]:
    """Words are quoted as in a shell."""
    try:
        return shlex.split(re.sub(r"\\\r?\n", "", _read_text(path, "a response file")))
    except ValueError as error:
        raise BadInputError(f"{path}: {str(error).lower()}") from error


def _read_patterns(path: Path) -> list[str]:
    lines = _read_text(path, "a list of functions").splitlines()
    patterns = list(filter(None, map(str.strip, lines)))
    try:
        compile_patterns(patterns)
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from error
    return patterns


def _read_text(path: Path, what: str) -> str:
    with open_input(path) as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES or b"\0" in data:
        raise BadInputError(f"{path}: {what} must be UTF-8 text of at most 64 MiB")
    return data.decode("utf-8-sig", "surrogateescape")
