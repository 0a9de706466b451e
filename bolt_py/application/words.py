"""The words of a command that are paths: `{}`, and those that must lead somewhere else."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

SETTING = re.compile(r"([-\w]+=)?(.*)", re.DOTALL)


def fill_in(command: Sequence[str], path: Path) -> list[str]:
    """`{}` is a whole word or the value of NAME={}. For a tree, a path may follow it."""

    def fill(value: str) -> str | None:
        is_placeholder = value == "{}" or (value.startswith("{}/") and path.is_dir())
        return str(path.absolute()) + value.removeprefix("{}") if is_placeholder else None

    return [_change_value(word, fill) for word in command]


def redirect(word: str, find_copy: Callable[[str], Path | None]) -> str:
    """If the word is a path that has a copy, the copy's, as absolute or relative as it was."""

    def change(value: str) -> str | None:
        if copy := find_copy(value):
            return str(copy) if os.path.isabs(value) else f"./{os.path.relpath(copy)}"
        return None

    return _change_value(word, change)


def _change_value(word: str, change: Callable[[str], str | None]) -> str:
    match = SETTING.fullmatch(word)
    assert match
    setting, value = match.groups("")
    return setting + (change(value) or value)
