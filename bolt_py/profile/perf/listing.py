"""Which files a recording is about, before any of its samples is counted."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from bolt_py.errors import BadInputError
from bolt_py.files import open_input
from bolt_py.profile.formats.lines import MAX_LINE_LENGTH
from bolt_py.profile.perf.file import DIRECTORY_HEADER, is_perf_data, open_perf_file
from bolt_py.profile.perf.maps import Mapping, base_name, read_mapping
from bolt_py.profile.perf.records import MAPPING_RECORDS
from bolt_py.profile.perf.script import is_perf_script, parse_mapping


def is_stored_recording(path: Path) -> bool:
    """Whether it is perf.data or its text, and can be read more than once."""
    head = _head(path)
    return is_perf_data(head) or is_perf_script(head)


def recorded_names(path: Path) -> set[str]:
    """The base names of the files whose code was mapped."""
    return {os.fsdecode(base_name(mapping.path)) for mapping in _mappings(path)}


def recorded_builds(path: Path) -> dict[bytes, set[bytes]]:
    """The build ids of each path: from the header or, after `--buildid-mmap`, from the mappings.

    Text gives none: its samples name no process, so two files at one address would both get them.
    """
    if not is_perf_data(_head(path)):
        return {}
    with open_perf_file(path) as file:
        if file.build_ids or not any(event.maps_with_build_ids for event in file.events.all):
            return file.build_ids
    builds: dict[bytes, set[bytes]] = {}
    for mapping in _mappings(path):
        if mapping.build_id:
            builds.setdefault(mapping.path, set()).add(mapping.build_id)
    return builds


def _head(path: Path) -> bytes:
    """Empty for a pipe, which must stay unread."""
    path = path / DIRECTORY_HEADER if path.is_dir() else path
    if not path.is_file():
        return b""
    with open_input(path) as file:
        return file.read(io.DEFAULT_BUFFER_SIZE)


def _mappings(path: Path) -> Iterator[Mapping]:
    head = _head(path)
    if is_perf_data(head):
        yield from filter(None, _mappings_in_records(path))
    elif is_perf_script(head):
        yield from filter(None, _mappings_in_text(path))


def _mappings_in_records(path: Path) -> Iterator[Mapping | None]:
    with open_perf_file(path) as file:
        for chunk in file.chunks():
            yield from (read_mapping(record)[1] for record in chunk.records(MAPPING_RECORDS))


def _mappings_in_text(path: Path) -> Iterator[Mapping | None]:
    with open_input(path) as file:
        for line in iter(partial(file.readline, MAX_LINE_LENGTH), b""):
            if b"PERF_RECORD_MMAP" in line:
                with suppress(BadInputError):  # The reader names a damaged line by its number.
                    yield parse_mapping(line.decode("utf-8", "surrogateescape"))[1]
