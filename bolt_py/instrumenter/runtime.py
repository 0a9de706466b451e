"""Assembling the runtime for one program, with the constants and the state that it uses."""

import os
import re
from dataclasses import dataclass
from importlib import resources

from bolt_py.arch.x86.encode import TRAP
from bolt_py.arch.x86.snippets import Snippet, make_snippet
from bolt_py.elf import cfi
from bolt_py.elf.address_map import RUNTIME
from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.emit.fragment import Fragment, Frame
from bolt_py.emit.frames import deepened, encode_rows
from bolt_py.errors import BadInputError
from bolt_py.options import InstrumentOptions
from bolt_py.profile.formats.counter_file import COMMON_BANK, IDENTITY_SIZE, Shape

ROUTINES = {"enter": 0, "slow": 0x100, "prepare": 0x180}
RUNTIME_SIZE = 0xC00
SOURCES = ("runtime.s", "banks.s")
MAX_PATH_LENGTH = 4000
MAX_BANKS = 1 << 15
# Each lock slows all others on the file, so later banks are held by their marks alone.
LOCKED_BANKS = 32
PICKS = 16  # How many of those later banks a process tries before it adds one.
CALL_PROBES = 16
# The kernel keeps other mappings at least 128 MiB below the top of the first thread's stack.
STACK_BELOW, STACK_ABOVE = 96 << 20, 16 << 20
# Offsets in the state. Fork wipes the first two pages, copies the third and shares the last.
WIPED_SIZE, STATE_SIZE = 2 * PAGE_SIZE, 4 * PAGE_SIZE
STATE = {"low": 0, "span": 8, "busy": 16, "attached": 24, "must_share": 32}
STATE |= {"scratch": 64, "path_buffer": 256}
STATE |= {"has_said": WIPED_SIZE, "is_atomic": WIPED_SIZE + 8, "common": WIPED_SIZE + 16}
STATE |= {"said": STATE_SIZE - PAGE_SIZE}
FAR = 1 << 30


@dataclass(frozen=True)
class Places:
    """Offsets from the start of the new code."""

    code_size: int = FAR
    description: int = FAR
    strings: int = FAR
    locks: int = FAR
    lock_count: int = 1
    state: int = FAR


def counter_path(options: InstrumentOptions) -> bytes:
    path = os.fsencode(options.counter_file.absolute())
    if len(path) > MAX_PATH_LENGTH or b"\0" in path:
        raise BadInputError(f"the counter file's path is longer than {MAX_PATH_LENGTH} bytes")
    return path


def make_strings(options: InstrumentOptions, description: bytes) -> dict[str, bytes]:
    path, suffix = counter_path(options), b"." + description[16:20].hex().encode()
    shown = path + b".<pid>.fdata" * options.append_pid
    return {
        "path": path + b"." * options.append_pid,
        "pid_suffix": b".fdata",
        "second_suffix": suffix,
        "boot_path": b"/proc/sys/kernel/random/boot_id",
        "namespace_path": b"/proc/self/ns/pid",
        "failure_message": b"bolt: cannot count in %s; running without a profile\n" % shown,
        "room_message": b"bolt: the disk or the file size limit leaves no room in %s; "
        b"running without a profile\n" % shown,
        "inexact_message": b"bolt: cannot make the counters atomic; counts in %s may be too low\n"
        % shown,
        "foreign_message": b"bolt: %s is not this program's; counting in %s%s\n"
        % (shown, shown, suffix),
    }


def pack_strings(strings: dict[str, bytes]) -> bytes:
    return b"".join(string + b"\0" for string in strings.values())


def call_slots(indirect_calls: int) -> int:
    """Room for several callees of the sites that run, the last one's probes, and the mark."""
    return (1 << max(12, (2 * indirect_calls).bit_length())) + CALL_PROBES


def assemble_runtime(
    options: InstrumentOptions, strings: dict[str, bytes], shape: Shape, places: Places
) -> dict[str, Snippet]:
    counters = places.state + STATE_SIZE
    values = {name: places.state + offset for name, offset in STATE.items()} | ROUTINES
    values |= {
        "code_size": places.code_size,
        "description": places.description,
        "locks": places.locks,
        "lock_count": places.lock_count,
        "counters": counters,
        "calls": counters + 8 * shape.counters,
        "call_shift": 33 - (shape.call_slots - CALL_PROBES).bit_length(),
        "probe_bytes": 16 * CALL_PROBES,
        "description_size": shape.description_size,
        "first_bank": shape.first_bank,
        "bank_size": shape.bank_size,
        "identity_size": IDENTITY_SIZE,
        "state_size": WIPED_SIZE,
        "stack_below": STACK_BELOW,
        "stack_span": STACK_BELOW + STACK_ABOVE,
        "max_banks": MAX_BANKS,
        "locked_banks": LOCKED_BANKS,
        "picks": PICKS,
        "common_bank": COMMON_BANK,
        "mark": shape.mark_offset,
        "append_pid": int(options.append_pid),
    }
    offset = places.strings
    for number, (name, string) in enumerate(strings.items()):
        values |= {name: offset, f"{name}_size": len(string), f"{name}_number": number}
        offset += len(string) + 1
    source = "".join(resources.files(__package__).joinpath(name).read_text() for name in SOURCES)
    source = re.sub("#.*", "", source).format_map({name: hex(n) for name, n in values.items()})
    _, *parts = re.split(r"routine (\w+):", source)
    return {name: make_snippet(body) for name, body in zip(parts[::2], parts[1::2])}


def runtime_fragment(routines: dict[str, Snippet]) -> Fragment:
    """Only `enter` and the ends of `slow` run with signals on, and their rows are exact."""
    code, rows = bytearray(TRAP * RUNTIME_SIZE), []
    fragment = Fragment(-1, b"", alignment=PAGE_SIZE)
    for (name, start), limit in zip(ROUTINES.items(), [*list(ROUTINES.values())[1:], RUNTIME_SIZE]):
        snippet = routines[name]
        assert start + len(snippet.code) <= limit
        code[start : start + len(snippet.code)] = snippet.code
        rows += [(start + at, deepened(cfi.ENTRY_ROW, depth)) for at, depth in snippet.depths]
        for lock in snippet.locks:
            fragment.locks.append(start + lock)
    fragment.code, fragment.frames = bytes(code), [Frame(0, len(code), encode_rows(rows))]
    fragment.pieces.extend([RUNTIME, RUNTIME_SIZE, 0, 0])
    return fragment
