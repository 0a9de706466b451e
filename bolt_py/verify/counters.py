"""The additions of an instrumented file: each is a known run of code that only counts.

Once that is shown they are replaced by no-ops, and the file is checked like an optimized one.
"""

import re
from dataclasses import replace

import numpy as np

from bolt_py.arrays import Ints, joined, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.verify.flow import ROWS_AT_ONCE, Flow
from bolt_py.verify.subject import Subject

# In hexadecimal. `cc` stands for a counter's displacement, `rr` for the start-up code's.
BELOW, ABOVE, SAVE, RESTORE = "488d642480", "488da42480000000", "9f0f90c0", "047f9e"
COUNT = "3e48ff05 cccccccc"
FORMS = (
    COUNT,
    f"{BELOW} 50 {SAVE} {COUNT} {RESTORE} 58 {ABOVE}",
    f"{BELOW} 68........ e8rrrrrrrr 488da42488000000",
)
LANDINGS = [f"5a59 {flags} 58 488da42488000000" for flags in ("", f"58 {RESTORE}")]
LOOKUPS = [
    f"{BELOW} (?P<push>.+) 50 {saves} 5152 488b4424{depth} 488d0d(?P<origin>.{{8}}) 4829c8"
    " 69d0.{8} c1ea(?P<shift>..) 488d0d(?P<table>.{8}) 483b04d1 75.."
    " 488d05(?P<counters>.{8}) 3e48ff04d0"
    f" 4863(?:4491|8491)(?P<size>..|.{{8}}) 4801c8 3effe0"
    f" ffc2 817cd1fc00000080 75.. {landing}"
    for saves, depth, landing in (("", "18", LANDINGS[0]), (f"{SAVE} 50", "20", LANDINGS[1]))
]
NO_KEY = -(1 << 63)
LONG_NOP = bytes.fromhex("0f1f840000000000")
SHORT_NOPS = (
    "",
    "90",
    "6690",
    "0f1f00",
    "0f1f4000",
    "0f1f440000",
    "660f1f440000",
    "0f1f8000000000",
)


def remove_counters(subject: Subject) -> tuple[Subject, Ints, Ints, Ints]:
    """The subject without them, and what remains for `check_counted_flow`."""
    kinds, sizes, _ = subject.map.pieces.T
    starts, data = subject.piece_starts, bytearray(subject.output.data)
    offsets = subject.output.offsets_of(starts)
    is_runtime = kinds == maps.RUNTIME
    subject.require(
        is_runtime == (np.arange(len(kinds)) == 0),
        starts,
        "the start-up code is not first and alone",
    )
    clobbers = _check_counters(subject, offsets)
    rows = [
        row
        for piece in np.flatnonzero(kinds == maps.LOOKUP).tolist()
        for row in _check_lookup(subject, piece)
    ]
    landings, keys, keeps_flags = np.array(sorted(set(rows)), np.int64).reshape(-1, 3).T
    is_added = kinds >= maps.COUNTER
    byte, is_data = np.frombuffer(data, np.uint8), is_runtime | (kinds == maps.TABLE)
    for size in np.unique(sizes[is_added & ~is_data]).tolist():
        filler = np.frombuffer(
            LONG_NOP * (size // 8) + bytes.fromhex(SHORT_NOPS[size % 8]), np.uint8
        )
        byte[offsets[is_added & ~is_data & (sizes == size), None] + np.arange(size)] = filler
    for offset, size in zip(offsets[is_data].tolist(), sizes[is_data].tolist()):
        byte[offset : offset + size] = 0xCC
    kinds[is_added] = maps.PADDING  # In place: the map is the verifier's own, and can be large.
    plain = replace(subject, output=replace(subject.output, data=bytes(data)))
    return plain, joined([clobbers, landings[keeps_flags == 0]]), landings, keys


def check_counted_flow(flow: Flow, clobbers: Ints, landings: Ints, keys: Ints) -> None:
    for low in range(0, len(clobbers), ROWS_AT_ONCE):
        some = clobbers[low : low + ROWS_AT_ONCE]
        problem = "a counter overwrites flags that are in use"
        flow.subject.require(~flow.reads_flags(some), some, problem)
    flow.require(landings, landings, keys, "the lookup")


def _counter_range(subject: Subject) -> range:
    added = [
        s for s in subject.output.loads if s.flags & c.PF_W and s.address > subject.tables.address
    ]
    return range(added[0].address, added[0].address + added[0].memory_size) if added else range(0)


def _check_counters(subject: Subject, offsets: Ints) -> Ints:
    """Returns those that change the flags."""
    kinds, sizes, _ = subject.map.pieces.T
    starts, counters = subject.piece_starts, _counter_range(subject)
    byte, word = np.frombuffer(subject.output.data, np.uint8), windows(subject.output.data, "<i4")
    is_known = kinds != maps.COUNTER
    for form in (form.replace(" ", "") for form in FORMS):
        rows = np.flatnonzero((kinds == maps.COUNTER) & (sizes == len(form) // 2))
        sound = np.ones(len(rows), bool)
        for at, digits in enumerate(re.findall("..", form)):
            if digits not in ("cc", "rr", ".."):
                sound &= byte[offsets[rows] + at] == int(digits, 16)
        for mark, low, high in (
            ("cccccccc", counters.start, counters.stop - 8),
            ("rrrrrrrr", starts[0], starts[0]),
        ):
            if (at := form.find(mark) // 2) > 0:
                targets = starts[rows] + at + 4 + word[offsets[rows] + at]
                sound &= (targets >= low) & (targets <= high)
        is_known[rows] = sound
    subject.require(is_known, starts, "the instructions are not those of a counter")
    return np.asarray(starts[(kinds == maps.COUNTER) & (sizes == len(COUNT.replace(" ", "")) // 2)])


def _check_lookup(subject: Subject, piece: int) -> list[tuple[int, int, int]]:
    """For each key: its landing, the old address that it is, and whether flags are kept."""
    start, site = int(subject.piece_starts[piece]), int(subject.map.pieces[piece, 2])
    text, output = subject.read_piece(piece).hex(), subject.output
    plain, keeping = (re.fullmatch(form.replace(" ", ""), text) for form in LOOKUPS)
    found, keeps_flags = keeping or plain, bool(keeping)
    if not found or not _is_push_of(subject, found["push"], site):
        raise subject.error_at(start, "the instructions are not those of a lookup")

    def number(name: str) -> int:
        return int.from_bytes(bytes.fromhex(found[name]), "little", signed=True)

    origin, table, counters = (
        start + found.end(name) // 2 + number(name) for name in ("origin", "table", "counters")
    )
    slots, room = number("size") // 8, _counter_range(subject)
    keys = np.frombuffer(output.read(table, 8 * max(0, slots)), "<i8")
    is_closed = len(keys) > 1 << max(0, 32 - number("shift")) and keys[-1] == NO_KEY
    if not is_closed or counters not in room or counters + 8 * slots - 1 not in room:
        raise subject.error_at(start, "the lookup may leave its table or its counters")
    distances = np.frombuffer(output.read(table + 8 * slots, 4 * slots), "<i4")
    places = table + distances[keys != NO_KEY].astype(np.int64)
    landing = bytes.fromhex(LANDINGS[keeps_flags])
    if any(output.read(place, len(landing)) != landing for place in places.tolist()):
        raise subject.error_at(start, "a landing of the lookup does not restore the registers")
    return [
        (place, origin + key, keeps_flags)
        for place, key in zip(places.tolist(), keys[keys != NO_KEY].tolist())
    ]


def _is_push_of(subject: Subject, digits: str, site: int) -> bool:
    """Whether it pushes the operand of the old jump."""
    push = bytes.fromhex(digits)
    jump = subject.original.read(site, len(push) + 2).lstrip(b"\x3e\xf2")[: len(push)]
    at = push.find(0xFF) + 1
    return 0 < at < len(push) and jump == push[:at] + bytes([push[at] ^ 0x10]) + push[at + 1 :]
