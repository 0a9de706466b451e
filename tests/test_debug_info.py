"""-update-debug-sections: other tools must say of moved code what they say of its original."""

import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import toolchain
from toolchain import PROGRAMS, run, symbols, tool

from bolt_py.arch.x86.decode import decode
from bolt_py.dwarf.update import update_debug_sections
from bolt_py.elf import address_map as kinds
from bolt_py.elf.binary import parse_binary, read_binary
from bolt_py.workers import Workers

C = [PROGRAMS / "lines.c", PROGRAMS / "lines_other.c"]
CPP = [PROGRAMS / "lines.cpp"]
STEPS = 200
UNAVAILABLE = ("<optimized out>", "<synthetic pointer>")
BUILDS = {
    "gcc": ("gcc", C, "-g"),
    "gcc-dwarf4-gz": ("gcc", C, "-gdwarf-4", "-gz", "-no-pie"),
    "clang": ("clang", C, "-g", "-gpubnames", "-fuse-ld=lld", "-Wl,--gdb-index", "-gz=zlib"),
    "clang-dwarf4": ("clang", C, "-gdwarf-4", "-fno-omit-frame-pointer"),
    "g++": ("g++", CPP, "-g"),
    "clang++": ("clang++", CPP, "-g"),
}


@dataclass
class Pair:
    old: Path
    new: Path
    sources: list[Path]
    messages: str
    address_map: kinds.AddressMap

    def moved_instructions(self):
        """The kind of piece, the old address and the new address of each."""
        binary, found = read_binary(self.new), self.address_map
        rows = []
        for (kind, size, old), new in zip(found.pieces.tolist(), found.new_addresses.tolist()):
            if kind != kinds.PADDING:
                starts = decode([(new, binary.read(new, size))])[0].address.tolist()
                rows += [
                    (kind, old + (start - new) * (kind == kinds.COPY), start) for start in starts
                ]
        assert len(rows) > 50
        return rows

    def mark(self, name):
        for source in self.sources:
            for number, line in enumerate(source.read_text().splitlines(), 1):
                if re.search(rf"MARK {name}\b", line):
                    return f"{source.name}:{number}"
        raise KeyError(name)


def optimize(directory, compiler, sources, *flags):
    old = directory / "old"
    run(tool(compiler), "-O2", *flags, *sources, "-o", old)
    new = toolchain.optimize(old, toolchain.train(old, STEPS), update_debug_sections=True)
    new.assert_same(STEPS)
    return Pair(old, new.path, sources, " ".join(new.result.warnings), new.address_map())


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture(params=BUILDS)
def pair(request, built, tmp_path_factory):
    name = request.param
    if name not in built:
        built[name] = optimize(tmp_path_factory.mktemp("debug"), *BUILDS[name])
    assert not built[name].messages
    return built[name]


def gdb(program, *commands):
    script = program.with_suffix(".gdb")
    settings = ["set width 0", "set auto-solib-add off", f"set args {STEPS}"]
    script.write_text("\n".join([*settings, *commands, ""]))
    return run(tool("gdb"), "-nx", "-batch", "-x", script, program).stdout


def symbolize(name, program, addresses):
    output = run(tool(name), "-afi", "-e", program, *map(hex, addresses)).stdout
    # The outermost name may come from the symbols, which also say what part of a function it is.
    output = re.sub(r"\.(cold(\.0)?|inlined|cont)$", "", output, flags=re.M)
    answers = re.split(r"^0x[0-9a-f]+\n", output, flags=re.M)[1:]
    assert len(answers) == len(addresses)
    return answers


def verifier_errors(program):
    plain = program.with_suffix(".plain")
    run(tool("objcopy"), "--decompress-debug-sections", program, plain)
    # The verifier never returns from a call site within nested scopes, which GCC writes. So
    # GCC's call sites are given the tag of their parameters.
    binary = read_binary(plain)
    table = binary.content(binary.section(".debug_abbrev"))
    retagged = re.sub(
        rb"\x48(?=[\0\1]\x7d\x01)|\x89(?=\x82\x01)", lambda m: bytes([m[0][0] + 1]), table
    )
    if b"clang version" not in binary.data:
        plain.write_bytes(binary.data.replace(table, retagged))
    report = run(tool("llvm-dwarfdump"), "--verify", plain, check=False, timeout=20).stdout
    assert "Verifying .debug_line" in report
    errors = re.findall(r"^error: (?!Aggregated|.* occurred \d+ time).*", report, re.M)
    return {re.sub(r"0x[0-9a-f]+", "", error) for error in errors}


@pytest.mark.parametrize("name", ["addr2line", "llvm-addr2line"])
def test_each_moved_instruction_has_the_frames_of_its_original(pair, name):
    _, olds, news = zip(*pair.moved_instructions())
    before, after = symbolize(name, pair.old, olds), symbolize(name, pair.new, news)
    dump = run(tool("llvm-dwarfdump"), "--debug-abbrev", pair.old).stdout
    if name == "addr2line" and "DW_FORM_rnglistx" in dump:
        # GNU addr2line 2.40 loses the original's inlined frames whose ranges have this form.
        before, after = ([frames.split("\n")[1] for frames in each] for each in (before, after))
    elif name == "addr2line":
        # The first time that it meets a DIE without a linkage name, it gives the symbol's name.
        before, after = ([frames.split("\n")[1:] for frames in each] for each in (before, after))
    assert after == before


def test_the_verifier_finds_nothing_new(pair):
    """It rejects some of GCC's operations, and does so again in a variable's copy."""
    assert not verifier_errors(pair.new) - verifier_errors(pair.old)


def test_gdb_stops_on_a_line_and_shows_each_frame(pair):
    commands = f"break {pair.mark('leaf')}", "run", "bt", "info symbol $pc", "print unit_id"
    before, after = (gdb(program, *commands) for program in (pair.old, pair.new))
    frame = re.compile(r"^#\d+ +(?:0x\w+ in )?(.*?) \(.*\) at .*?([^/\s]+:\d+)$", re.M)
    assert frame.findall(after) == frame.findall(before)
    places = [place for _, place in frame.findall(after)]
    assert places[:3] == [pair.mark(name) for name in ("leaf", "through", "middle")]
    assert "in section .text" in after and ".org" not in after
    assert after.splitlines()[-1] == before.splitlines()[-1]


def variables_at(program, addresses):
    """What `bt full` prints on the first visit of each address, by frame and name."""
    anchor = symbols(program)["sink"]
    commands = ["set print entry-values no", "starti"]
    for index, address in enumerate(addresses):
        commands.append(f"tbreak *((char *) &sink + {address - anchor})")
        commands += ["commands", "silent", f"echo @@{index}\\n", "bt full", "continue", "end"]
    values = {}
    for stop in gdb(program, *commands, "continue").split("@@")[1:]:
        index, *frames = re.split(r"^#\d+ +(?:0x\w+ in )?", stop, flags=re.M)
        for frame in frames:
            found = re.findall(r"(\w+) ?= ?(-?[\d.]+(?=[,)\n])|<[\w ]+>)", frame)
            values[int(index), frame.split(" (")[0]] = found
    return values


def test_variables_print_and_are_never_wrong(pair):
    rows = [row for row in pair.moved_instructions() if row[0] == kinds.COPY]
    copies = Counter(old for _, old, _ in rows)
    rows = [row for row in rows if copies[row[1]] == 1]
    _, olds, news = zip(*rows[:: len(rows) // 100 + 1])
    before, after = variables_at(pair.old, olds), variables_at(pair.new, news)
    known = kept = 0
    for key in before.keys() & after.keys():
        # Stack slots that are not yet assigned hold leftovers, addresses among them.
        leftovers = {name for name, value in before[key] if len(value) > 9 and value[0] != "<"}
        for name, value in after[key]:
            assert value in UNAVAILABLE or name in leftovers or (name, value) in before[key], key
        known += sum(value not in UNAVAILABLE for _, value in before[key])
        kept += sum(value not in UNAVAILABLE for _, value in after[key])
    assert known > 200 and kept >= 0.9 * known


@pytest.mark.parametrize("pair", list(BUILDS)[:4], indirect=True)
def test_breakpoints_spare_the_jump_at_an_old_entry(pair):
    places = ["tiny", "peek", pair.mark("tiny"), pair.mark("peek")]
    commands = [f'dprintf {place},"hit {index}\\n"' for index, place in enumerate(places)]
    output = gdb(pair.new, *commands, "run", "info breakpoints")
    assert "exited normally" in output
    assert all(f"hit {index}\n" in output for index in range(len(places)))
    jump = symbols(pair.new)["tiny.org.0"] & 0xFFF
    addresses = [int(word, 16) & 0xFFF for word in re.findall(r" y +0x(\w+)", output)]
    assert not [address for address in addresses if jump < address < jump + 5]


@pytest.mark.parametrize("pair", ["gcc", "clang"], indirect=True)
def test_each_unit_sees_its_own_statics(pair):
    output = gdb(pair.new, f"break {pair.mark('other')}", "run", "p unit_id", "up", "p unit_id")
    assert re.findall(r"^\$\d = (.*)", output, re.M) == ["2", "1"]


@pytest.mark.parametrize(
    ("flag", "warning"), [("-gsplit-dwarf", "split DWARF"), ("-gdwarf64", "64-bit DWARF")]
)
def test_unsupported_dwarf_gives_a_warning_and_a_working_binary(tmp_path, flag, warning):
    result = optimize(tmp_path, "gcc", C, "-g", flag)
    assert warning in result.messages
    old, new = read_binary(result.old), read_binary(result.new)
    assert new.content(new.section(".debug_info")) == old.content(old.section(".debug_info"))


def move_whole(program, *names):
    """The address map and the fragments of functions that are copied as they are."""
    start = place = 1 << 24
    pieces, fragments, patches = [], [], []
    listing = run(tool("nm"), "-nS", program).stdout
    for fields in re.findall(rf"^(\w+) (\w+) T (?:{'|'.join(names)})$", listing, re.M):
        address, size = (int(field, 16) for field in fields)
        pieces.append((kinds.COPY, size, address))
        fragments.append((place, place + size, address))
        patches.append((kinds.ENTRY, address, 0))
        place += size
    tables = np.array(pieces), np.array(patches), *np.zeros((2, len(pieces)), int)
    return kinds.AddressMap(b"", start, *tables), np.array(fragments)


@pytest.mark.parametrize("pair", ["gcc"], indirect=True)
def test_a_damaged_unit_does_not_affect_the_others(pair):
    data, info = bytearray(pair.old.read_bytes()), read_binary(pair.old).section(".debug_info")
    data[info.offset + 4] = 9  # The first unit's version.
    moves = move_whole(pair.old, "middle", "other_unit")
    sections, warnings = update_debug_sections(
        parse_binary(pair.old, bytes(data)), *moves, Workers(1)
    )
    assert len(warnings) == 1 and "the unit at .debug_info+0x0: unreadable DWARF" in warnings[0]
    assert len(sections[".debug_info"]) > info.size


@pytest.mark.parametrize("pair", list(BUILDS)[:4], indirect=True)
def test_damaged_dwarf_never_raises(pair):
    binary, chance = read_binary(pair.old), random.Random(1)
    moves = move_whole(pair.old, "middle", "tiny", "other_unit")
    warned = 0
    for section in [s for s in binary.sections if s.name.startswith(".debug_")] * 4:
        data = bytearray(binary.data)
        for _ in range(3):
            data[section.offset + chance.randrange(section.size)] = chance.randrange(256)
        damaged = parse_binary(pair.old, bytes(data))
        warned += bool(update_debug_sections(damaged, *moves, Workers(1))[1])
    assert warned
