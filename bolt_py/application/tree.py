"""An installed application: a directory, copied with its links, modes, owners and times."""

import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from bolt_py.application.launch import Launch
from bolt_py.application.package import (
    DEBUG_SUFFIX,
    HEAD_SIZE,
    Package,
    Replace,
    Substitute,
    is_loadable,
    search_first,
)
from bolt_py.application.scratch import scratch_directory
from bolt_py.application.tree_losses import describe_paths, describe_privileges
from bolt_py.application.usage import Usage, observe
from bolt_py.application.words import redirect
from bolt_py.errors import BadInputError, OutputError
from bolt_py.files import check_outputs, open_input


class Tree(Package):
    def __init__(self, path: Path) -> None:
        self.path, self.root, self.warnings = path, path.resolve(), []
        self._entries = _list_entries(self.root)
        self._names: dict[tuple[int, int], list[str]] = defaultdict(list)  # Hard links share one.
        for name, status in self._entries.items():
            if stat.S_ISREG(status.st_mode):
                self._names[_identity(status)].append(name)
        self.files = {}
        self._used: set[str] = set()
        for name, *_ in self._names.values():
            with open_input(path / name) as file:
                if is_loadable(name, file.read(HEAD_SIZE)):
                    self.files[name] = path / name

    def observe(self, launch: Launch) -> Usage:
        return observe(launch, self.root, [self.root / name for name in self.files])

    def locate(self, used: Iterable[str]) -> dict[str, list[Path]]:
        found: dict[str, set[Path]] = defaultdict(set)
        for path in used:
            with suppress(OSError):
                names = self._names.get(_identity(os.stat(path)))
                if names and names[0] in self.files:
                    found[names[0]] |= {Path(path), *(self.root / name for name in names)}
        self._used.update(found)
        return {name: sorted(places) for name, places in found.items()}

    def imitate(
        self, directory: Path, substitutes: Mapping[str, Substitute], words: Sequence[str]
    ) -> Launch:
        with _writing(directory):
            self._copy_to(directory, keeps_targets=True)
            for name, substitute in substitutes.items():
                self._replace(directory, name, substitute.file)
        find_copy = partial(self._find_copy, directory)
        environment = {
            name: os.pathsep.join(redirect(part, find_copy) for part in value.split(os.pathsep))
            for name, value in os.environ.items()
        }
        if libraries := [(directory / name).parent for name in substitutes if ".so" in name]:
            environment["LD_LIBRARY_PATH"] = search_first(environment, "LD_LIBRARY_PATH", libraries)
        program = redirect(shutil.which(words[0]) or words[0], find_copy)
        return Launch(
            [program, *(redirect(word, find_copy) for word in words[1:])], None, environment
        )

    def check_output(self, output: Path, others: list[Path], inputs: list[Path]) -> Path:
        real = Path(os.path.realpath(output))
        for path in [output, *others]:
            if Path(os.path.realpath(path)).is_relative_to(self.root):
                raise OutputError(f"{path}: it lies in {self.path}, which is an input")
        if inside := [path for path in others if Path(os.path.realpath(path)).is_relative_to(real)]:
            raise OutputError(f"{inside[0]}: it lies in {output}, which will be a copy of the tree")
        if real.exists() and (not real.is_dir() or any(real.iterdir()) or real.is_mount()):
            raise OutputError(f"{output}: it exists already; remove it, or choose another name")
        check_outputs(others if real.exists() else [output, *others], inputs)
        return output

    @contextmanager
    def write_copy(self, output: Path) -> Iterator[Replace]:
        """The copy is made first, so it has nothing of what a training command writes."""
        real = Path(os.path.realpath(output))

        def replace(name: str, content: Path) -> None:
            with _writing(output):
                self._replace(staged, name, content)
                if (debug_file := Path(f"{content}{DEBUG_SUFFIX}")).exists():
                    _add_file(staged / f"{name}{DEBUG_SUFFIX}", debug_file)
            self._used.add(name)

        with scratch_directory(real.parent) as staged:
            with _writing(output):
                self._copy_to(staged)
            yield replace
            self.warnings += describe_paths(self.root, self._entries, self._used, real)
            with _writing(output):
                self.warnings += describe_privileges(self.root, self._entries, staged)
                _copy_attributes(self.root, staged, self.root.stat())
                staged.rename(real)

    def _copy_to(self, target: Path, keeps_targets: bool = False) -> None:
        """With `keeps_targets`, each symbolic link is made to lead to what it meant."""
        for name, status in self._entries.items():
            source, copy = self.root / name, target / name
            if stat.S_ISDIR(status.st_mode):
                copy.mkdir(stat.S_IRWXU)
            elif stat.S_ISLNK(status.st_mode):
                copy.symlink_to(self._aim(source, target) if keeps_targets else os.readlink(source))
            elif not stat.S_ISREG(status.st_mode):
                os.mknod(copy, status.st_mode, status.st_rdev)
            elif (first := self._names[_identity(status)][0]) != name:
                os.link(target / first, copy)
            else:
                shutil.copyfile(source, copy)
        for name, status in reversed(self._entries.items()):  # A directory after what it holds.
            _copy_attributes(self.root / name, target / name, status)

    def _replace(self, target: Path, name: str, content: Path) -> None:
        """In place, so that hard links stay."""
        (target / name).chmod(stat.S_IRUSR | stat.S_IWUSR)
        shutil.copyfile(content, target / name)
        _copy_attributes(self.root / name, target / name, self._entries[name])

    def _aim(self, link: Path, target: Path) -> str:
        text = os.readlink(link)
        meant = Path(os.path.normpath(link.parent / text))
        if not meant.is_relative_to(self.root):
            return str(meant)
        return str(target / meant.relative_to(self.root)) if os.path.isabs(text) else text

    def _find_copy(self, directory: Path, word: str) -> Path | None:
        if "/" not in word and not (word and os.path.realpath(word) == str(self.root)):
            return None
        folder, name = os.path.split(word)
        for path in (os.path.join(os.path.realpath(folder), name), os.path.realpath(word)):
            if os.path.exists(word) and Path(os.path.normpath(path)).is_relative_to(self.root):
                return directory / os.path.relpath(path, self.root)
        return None


def _list_entries(root: Path) -> dict[str, os.stat_result]:
    """Each directory comes before what it holds. No symbolic link is followed."""
    entries, directories = {}, [""]
    try:
        for directory in directories:
            for name in sorted(os.listdir(root / directory)):
                name = os.path.join(directory, name)
                entries[name] = os.lstat(root / name)
                if stat.S_ISDIR(entries[name].st_mode):
                    directories.append(name)
    except OSError as error:
        raise BadInputError(f"{error.filename}: cannot read: {error.strerror}") from error
    return entries


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _copy_attributes(source: Path, copy: Path, status: os.stat_result) -> None:
    """The owner comes first, since changing it clears set-user-ID bits and capabilities."""
    with suppress(OSError):  # Only root can give a file away.
        os.chown(copy, status.st_uid, status.st_gid, follow_symlinks=False)
    shutil.copystat(source, copy, follow_symlinks=False)
    made = copy.lstat()
    if stat.S_ISREG(made.st_mode):  # It must not come to run with our rights.
        lent = stat.S_ISUID * (made.st_uid != status.st_uid)
        lent |= stat.S_ISGID * (made.st_gid != status.st_gid)
        if made.st_mode & lent:
            copy.chmod(stat.S_IMODE(made.st_mode) & ~lent)


def _add_file(path: Path, content: Path) -> None:
    """What had the name may be a link to the input, and its directory may be read-only."""
    mode = stat.S_IMODE(path.parent.stat().st_mode)
    path.parent.chmod(mode | stat.S_IWUSR)
    path.unlink(missing_ok=True)
    shutil.copyfile(content, path)
    path.parent.chmod(mode)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{output}: cannot write: {error.strerror} ({error.filename})") from error
