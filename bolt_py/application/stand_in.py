"""Making a command use other files where it would use the input's, which stay untouched."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bolt_py.application import namespace
from bolt_py.application.launch import Launch
from bolt_py.application.package import Package, Substitute, search_first
from bolt_py.application.scratch import (
    Counters,
    reachable_directory,
    scratch_directory,
    secret_directory,
)
from bolt_py.application.words import fill_in, redirect
from bolt_py.errors import BadInputError
from bolt_py.files import writing

LIBRARY_NAME = re.compile(r"\.so(\.|$)")


@contextmanager
def stand_in(
    binary: Path, substitute: Path, command: Sequence[str], counters: Counters | None = None
) -> Iterator[Launch]:
    """How to run `command` so that a copy of `substitute` stands in for `binary`."""
    real = binary.resolve()
    words = fill_in(command, binary)
    if _is_same(words[0], binary):  # Not one of that name on PATH.
        words[0] = os.path.abspath(words[0])
    with scratch_directory() as scratch:
        if launch := _cover([Substitute(substitute, [real])], words, counters, scratch):
            yield launch
            return
    with reachable_directory() as reachable:
        scratch = secret_directory(reachable)
        # Beside the binary, a copy finds the same libraries and data.
        is_beside = os.access(real.parent, os.W_OK)
        sibling = (real.parent if is_beside else scratch) / f".bolt-{secrets.token_hex(6)}"

        def find_copy(word: str) -> Path | None:
            return sibling if "/" in word and _is_same(word, binary) else None

        try:
            _copy(substitute, sibling, real)
            variable = "LD_LIBRARY_PATH" if LIBRARY_NAME.search(real.name) else "PATH"
            links = _link_names(binary, sibling, scratch / "links", variable != "PATH")
            executable, *rest = (redirect(word, find_copy) for word in words)
            yield Launch(
                [words[0], *rest],  # The program still sees its own name.
                executable=executable,
                environment=os.environ | {variable: search_first(os.environ, variable, [links])},
                warnings=(_describe_gap(binary, f"as {{}} and through {variable}", is_beside),),
                originals={str(sibling): str(real)},
            )
        finally:
            sibling.unlink(missing_ok=True)


@contextmanager
def stand_ins(
    package: Package,
    substitutes: Mapping[str, Substitute],
    words: Sequence[str],
    changes_root: bool,
    counters: Counters | None = None,
) -> Iterator[Launch]:
    """The same for several files of a tree or a wheel."""
    with scratch_directory() as scratch:
        if not changes_root and (launch := _cover(substitutes.values(), words, counters, scratch)):
            yield launch
            return
    with reachable_directory() as reachable:
        imitation = secret_directory(reachable)
        launch = package.imitate(imitation, substitutes, words)
        if counters and changes_root:
            counters.link_below(imitation)
        covers = [(package.path.resolve(), imitation)]
        if changes_root and namespace.can_cover(covers):
            yield Launch(words, prepare=partial(namespace.cover, covers))
        else:
            gap = _describe_gap(package.path, "in the command's words and environment", True)
            yield replace(launch, warnings=(gap,))


def _cover(
    substitutes: Iterable[Substitute], words: Sequence[str], counters: Counters | None, copies: Path
) -> Launch | None:
    """None if this system allows no mounts."""
    covers = []
    for index, (file, places) in enumerate(substitutes):
        copy = _copy(file, copies / str(index), places[0])
        covers += [(place, copy) for place in places]
    if counters:
        covers.append((counters.directory, counters.make_view()))
    if namespace.can_cover(covers):
        return Launch(words, prepare=partial(namespace.cover, covers))
    if counters:
        counters.open_to_those_who_know()
    return None


def _is_same(path: str | Path, binary: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(binary)


def _copy(source: Path, target: Path, model: Path) -> Path:
    """With the model's owner, and its times, so that make sees nothing to rebuild."""
    if not source.is_file() or not model.is_file():
        raise BadInputError(f"{model if source.is_file() else source}: not a regular file")
    with writing(target):
        shutil.copyfile(source, target)
        status = model.stat()
        with suppress(OSError):  # Only root can give a file away.
            os.chown(target, status.st_uid, status.st_gid)
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    return target


def _link_names(binary: Path, copy: Path, directory: Path, with_neighbours: bool) -> Path:
    """Each name of the binary leads to the copy. A library's $ORIGIN will be this directory."""
    directory.mkdir()
    entries = {entry.name: entry for entry in [*binary.resolve().parent.iterdir(), binary]}
    for name, entry in entries.items():
        if _is_same(entry, binary):
            (directory / name).symlink_to(copy)
        elif with_neighbours:
            (directory / name).symlink_to(entry)
    return directory


def _describe_gap(original: Path, how: str, is_beside: bool) -> str:
    return (
        f"this system allows no private mounts, so a copy stood in for {original} only {how}; "
        "a script, RPATH or dlopen that has its path still used the original"
        + "; the copy could not be put beside it, where it may look for files"
        * (not is_beside)
    )
