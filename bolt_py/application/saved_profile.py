"""The profile of a tree or a wheel: NAME.fdata for each file, in a ZIP archive or a directory.

A perf recording serves too, as the profile of each file that it shows to have been loaded.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from bolt_py.application.archive import open_archive, read_member
from bolt_py.application.package import Package
from bolt_py.application.train_package import Candidate, Training
from bolt_py.errors import BadInputError
from bolt_py.files import open_output
from bolt_py.merging import merge
from bolt_py.profile.perf.listing import is_stored_recording, recorded_names

SUFFIX = ".fdata"
WHAT = f"a profile of a tree or a wheel: a perf recording, or a ZIP or directory of NAME{SUFFIX}"
# What changes in a file's name between releases: auditwheel's hashes, and version numbers.
VERSION = re.compile(r"-[0-9a-f]{8}\b|[-.]?\d+")


def save_profiles(candidates: Iterable[Candidate], path: Path) -> None:
    with open_output(path) as file, ZipFile(file, "w") as archive:
        for candidate in candidates:
            if candidate.profile:
                member = ZipInfo(quote(os.fsencode(candidate.name), "/+@ ") + SUFFIX)
                member.compress_type, member.external_attr = ZIP_DEFLATED, 0o644 << 16
                with archive.open(member, "w", force_zip64=True) as fdata:
                    merge([candidate.profile], fdata)  # type: ignore[arg-type]


def load_profiles(path: Path, package: Package, old: Package | None, scratch: Path) -> Training:
    """`old` is the earlier build on which the profile was taken."""
    profiled = old or package
    if is_stored_recording(path):
        loaded = recorded_names(path)
        profiles = {name: path.absolute() for name in profiled.files if Path(name).name in loaded}
    else:
        profiles = _list_directory(path) if path.is_dir() else _unpack(path, scratch)
    counterparts = _pair_names(profiled.files, package.files)
    candidates, unused = {}, []
    for name, profile in sorted(profiles.items()):
        if new_name := counterparts.get(name):
            earlier = old.files[name] if old else None
            label = str(path) if profile == path.absolute() else f"{path}/{name}{SUFFIX}"
            candidates[new_name] = Candidate(
                new_name, profile=profile, profile_label=label, profiled_binary=earlier
            )
        else:
            unused.append(name)
    where = f"both {old.path} and {package.path}" if old else package.path
    if not candidates:
        raise BadInputError(f"{path}: it has no profile of a file that is in {where}")
    warnings = [f"{path}: {name} is not in {where}, so its profile is not used" for name in unused]
    return Training(list(candidates.values()), warnings=tuple(warnings))


def _list_directory(path: Path) -> dict[str, Path]:
    return {_file_name(str(file.relative_to(path))): file for file in path.rglob(f"*{SUFFIX}")}


def _unpack(path: Path, scratch: Path) -> dict[str, Path]:
    profiles = {}
    with open_archive(path, WHAT) as archive:
        for index, member in enumerate(archive.infolist()):
            if member.filename.endswith(SUFFIX):
                profiles[_file_name(member.filename)] = unpacked = scratch / f"{index}{SUFFIX}"
                with open_output(unpacked) as file:
                    file.writelines(read_member(archive, member))
    return profiles


def _file_name(member: str) -> str:
    return unquote(member.removesuffix(SUFFIX), errors="surrogateescape")


def _pair_names(old_names: Iterable[str], new_names: Iterable[str]) -> dict[str, str]:
    """A name that is gone belongs to the one new name that differs only in its version."""
    old, new = set(old_names), set(new_names)
    renamed = defaultdict(list)
    for name in new - old:
        renamed[VERSION.sub("", name)].append(name)
    pairs = {name: name for name in old & new}
    for name in old - new:
        if len(found := renamed[VERSION.sub("", name)]) == 1:
            pairs[name] = found[0]
    return pairs
