"""Sound inputs of every format, ways to damage them, and the code that each must not crash.

The tests and `scripts/fuzz` share it. Every consumer may raise BoltError and nothing else.
"""

import contextlib
import hashlib
import lzma
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import perf_builder as pb
from toolchain import PROGRAMS, build, optimize

import bolt_py
from bolt_py import pipeline
from bolt_py.dwarf.sample_profile import build_sample_profile
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.elf.binary import parse_binary, read_binary
from bolt_py.elf.cfi import read_rows
from bolt_py.elf.eh_frame import parse_eh_frame, read_eh_frame
from bolt_py.elf.headers import SECTION_HEADER, SEGMENT_HEADER
from bolt_py.elf.lsda import TypeTable, parse_lsda
from bolt_py.elf.reader import Reader
from bolt_py.errors import BoltError
from bolt_py.lift.program import read_program
from bolt_py.lift.regions import NAMELESS
from bolt_py.options import AggregateOptions, InstrumentOptions, OptimizeOptions
from bolt_py.profile.addresses import to_names
from bolt_py.profile.formats import counter_file
from bolt_py.profile.formats.fdata import parse_fdata, write_fdata
from bolt_py.profile.formats.preaggregated import read_preaggregated
from bolt_py.profile.sources import read_contexts, read_recordings
from bolt_py.workers import Workers

FORMATS = ["perf.data", "perf-script", "fdata", "pre-aggregated", "counters", "probes"]
FORMATS += ["eh_frame", "lsda", "map", "elf"]
BIAS = 0x5555_0000_0000
UNPACKED = b"unpacked"  # Starts an input that is given its checksums before it is read.
MAP_HEAD = maps.HEADER.size + maps.MORE_COUNTS.size
CUT = b"<cut>"
EDGES = [0, 1, 0x7F, 0x80, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**47, 2**63 - 1, 2**63, 2**64 - 1]
WORDS = [b"0", b"-1", b"7" + b"f" * 15, b"%d" % (2**63 - 1), b"%d" % 2**62, b"9" * 20, b"main"]


def damage_bytes(data, rng, spans=None):
    """A few overwritten fields, sometimes a cut. `spans` are the offsets and sizes to aim at."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, size = rng.choice(spans or [(0, len(data))])
        width = rng.choice([1, 1, 2, 4, 8])
        at = start + rng.randrange(size) // width * width
        old = int.from_bytes(data[at : at + width], "little")
        near = old ^ 1 << rng.randrange(8 * width), old + rng.randint(-16, 16)
        new = rng.choice([*near, rng.choice(EDGES), rng.getrandbits(64)])
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damage_text(data, rng):
    """Mostly whole fields, so that much of it still parses and reaches the optimizer."""
    if rng.random() < 0.3:
        return damage_bytes(data, rng)
    lines = [line.split(b" ") for line in data.splitlines()]
    for _ in range(rng.randint(1, 5)):
        line, other = rng.choice(lines), rng.choice(lines)
        at = rng.randrange(len(line))
        line[at] = rng.choice([rng.choice(WORDS), other[at % len(other)], line[at][:-1] + b"3"])
    return b"".join(b" ".join(line) + b"\n" for line in lines)


def without_sections(data):
    return data[:0x28] + bytes(8) + data[0x30:0x3C] + bytes(4) + data[0x40:]


def unpack_counters(data):
    """The header, the content of each chunk, and the first bank without its empty end."""
    *_, size, counters, slots, _ = counter_file.HEADER.unpack_from(data)
    parts, at = [data[: counter_file.HEADER.size]], counter_file.HEADER.size
    while at < size:
        packed_size, _ = struct.unpack_from("<II", data, at)
        parts.append(zlib.decompress(data[at + 8 : at + 8 + packed_size]))
        at += 8 + packed_size
    words = memoryview(data)[counter_file.Shape(size, counters, slots).first_bank :].cast("Q")
    table = words[counters : counters + 2 * slots]
    calls = b"".join(pb.words(*pair) for pair in zip(table[::2], table[1::2]) if pair[1])
    return UNPACKED + CUT.join([*parts, words[:counters].tobytes() + calls])


def pack_counters(data):
    if not data.startswith(UNPACKED) or CUT not in data:
        return data
    head, *chunks, bank = data.removeprefix(UNPACKED).split(CUT)
    layout, body = counter_file.HEADER, b"".join(map(counter_file.pack_chunk, chunks))
    magic, version, _, *rest = layout.unpack_from(head.ljust(layout.size))
    rest[2] = layout.size + len(body)
    shape = counter_file.Shape(*rest[2:5])
    identity = hashlib.sha256(layout.pack(b"", 0, b"", *rest) + body).digest()[:16]
    description = layout.pack(magic, version, identity, *rest) + body
    return description.ljust(shape.first_bank, b"\0") + bank.ljust(1 << 17, b"\0")


def pack_map(data):
    if not data.startswith(UNPACKED):
        return data
    data, size = data.removeprefix(UNPACKED), maps.HEADER.size
    packed = maps._compress(data[MAP_HEAD:])  # So that a sound map keeps its size.
    return data[: size - 8] + pb.words(len(packed)) + data[size:MAP_HEAD] + packed


@dataclass(frozen=True)
class Format:
    seeds: list[bytes]
    damage: Callable  # From a seed and a random.Random to an input.
    use: Callable  # Puts an input through whole operations.
    parse: Callable | None = None  # Puts an input through its parser alone.


class Samples:
    """One small program with its profiles and its optimized copy, in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.program = build(PROGRAMS / "assorted.cpp", directory / "app", "-pie", "-fPIE")
        self.optimized = optimize(self.program)
        self.binary, self.output = read_binary(self.program), read_binary(self.optimized.path)
        self.fdata, self.result = directory / "app.fdata", directory / "result"
        bolt_py.merge([self.optimized.profile], self.fdata)
        solved, names = counter_file.read_counter_file(self.optimized.profile).solve()
        nameless = replace(names, names=[f"{NAMELESS}{start:x}" for start in names.starts])
        with self.fdata.open("ab") as file:  # So that it also fits a copy without symbols.
            write_fdata(to_names(solved, nameless), file)
        self.branches = [row for row in solved.branches.tolist() if min(row[:2]) > 0]

    @cached_property
    def formats(self):
        makers = [self._perf_data, self._perf_script, self._fdata, self._preaggregated]
        makers += [self._counters, self._probes, self._eh_frame, self._lsda, self._map, self._elf]
        return {name: make() for name, make in zip(FORMATS, makers, strict=True)}

    def write(self, data, name="input"):
        (self.directory / name).write_bytes(data)
        return self.directory / name

    def perf_records(self, event):
        """A mapping of the program's code, and samples that hold each of its branches."""
        code = next(load for load in self.binary.loads if load.flags & c.PF_X)
        records = [event.mmap2(str(self.program), BIAS + code.address, 0x1000, code.offset)]
        for source, target, *_ in self.branches:
            onward = next((row for row in self.branches if row[0] >= target), self.branches[0])
            stack = [(BIAS + onward[0], BIAS + onward[1]), (BIAS + source, BIAS + target)]
            records.append(event.sample(stack, ip=BIAS + target))
        return records

    def _optimize(self, data):
        pipeline.optimize(self.program, self.write(data), self.result)

    def _perf_data(self):
        rich = pb.Event(0xFFF | pb.IDENTIFIER, read_format=15)
        timer = pb.Event(pb.PLAIN | pb.IDENTIFIER, id=2)
        ids, seeds = {str(self.program): self.binary.build_id}, []
        for events in ([pb.Event()], [timer], [rich, timer]):
            records = self.perf_records(events[0])[:12]
            records += [events[-1].fork(20, 10, 5), events[-1].comm(20, 6), events[-1].sample()]
            for form in (pb.file_format, pb.pipe_format):
                seeds.append(form(events, records, ids, ["cycles", "clock"][: len(events)]))
            seeds.append(pb.file_format(events, pb.compressed(records, version=len(events)), ids))

        def parse(data):
            read_recordings(self.binary, [self.write(data)], AggregateOptions(), Workers(1))

        return Format(seeds, damage_bytes, self._optimize, parse)

    def _perf_script(self):
        code = next(load for load in self.binary.loads if load.flags & c.PF_X)
        mapping = f"[{BIAS + code.address:#x}(0x4000) @ {code.offset:#x} fe:00 7 0]: r-xp"
        head = f"PERF_RECORD_MMAP2 7/7: {mapping} {self.program}\n"
        head += f"PERF_RECORD_MMAP 7/7: [{2 * BIAS:#x}(0x9000) @ 0]: x /lib/libc.so\n"
        plain, chained, as_offsets = [head], [head], [head]
        for number, (source, target, *_) in enumerate(self.branches[:40]):
            onward = next((row for row in self.branches if row[0] >= target), self.branches[0])
            stack = "".join(
                f" {BIAS + a:#x}/{BIAS + b:#x}/M/-/-/3/ " for a, b in (onward[:2], (source, target))
            )
            plain.append(f"{number + 1}\n {BIAS + onward[1]:16x}{stack}\n")
            for lines, bias in ((chained, BIAS), (as_offsets, code.offset - code.address)):
                lines.append(f"\n\t{bias + onward[1]:16x}\n\t{bias + source + 5:16x}\n{stack}\n")
        program = read_program(self.binary, Workers(1))

        def parse(data):
            paths, options = [self.write(data)], AggregateOptions()
            read_recordings(self.binary, paths, options, Workers(1))
            read_contexts(self.binary, program, paths, options, Workers(1))

        seeds = ["".join(lines).encode() for lines in (plain, chained, as_offsets)]
        return Format(seeds, damage_text, self._optimize, parse)

    def _probes(self):
        path, sources = self.directory / "probed", PROGRAMS / "contexts.c"
        build(sources, path, "-fpseudo-probe-for-profiling", compiler="clang")
        binary = read_binary(path)
        section, code = binary.section(".pseudo_probe"), binary.section(".text")
        ranges = np.array([(at, at + 15, 10) for at in range(code.address, code.end, 16)])

        def parse(content):
            data = bytearray(binary.data)
            data[section.offset : section.offset + section.size] = content[: section.size].ljust(
                section.size, b"\0"
            )
            build_sample_profile(replace(binary, data=bytes(data)), ranges, ranges[:0], Workers(1))

        return Format([binary.content(section)], damage_bytes, parse, parse)

    def _fdata(self):
        branches = self.fdata.read_bytes()
        fields = [line.split() for line in branches.splitlines()]
        samples = b"".join(b" ".join([*f[3:6], f[7]]) + b"\n" for f in fields)
        seeds = [branches, b"no_lbr cpu-clock:u:\n" + samples + b"4 main a 4 total 8 1\n"]
        return Format(
            seeds, damage_text, self._optimize, lambda data: parse_fdata(self.write(data))
        )

    def _preaggregated(self):
        traces = [
            b"T %x %x %x %d\nB %x %x 3 1\nF %x %x 2\n" % (a, b, b, n, a, b, b, b)
            for a, b, n, _ in self.branches
        ]
        samples = [b"S %x %d\n" % (row[1], row[2]) for row in self.branches]

        def use(data):
            options = AggregateOptions(pre_aggregated=True)
            bolt_py.aggregate(self.program, [self.write(data)], self.result, options)

        def parse(data):
            read_preaggregated(self.write(data), basic_events=False)

        return Format(
            [b"".join(traces), b"".join([b"E clock\n", *samples])], damage_text, use, parse
        )

    def _counters(self):
        unpacked = unpack_counters(self.optimized.profile.read_bytes())

        def damage(data, rng):
            return damage_bytes(data, rng, None if data == unpacked else [(0, 1000), (4096, 400)])

        def use(data):
            bolt_py.merge([self.write(pack_counters(data))] * 2, self.result)
            self._optimize(pack_counters(data))

        def parse(data):
            to_names(*counter_file.read_counter_file(self.write(pack_counters(data))).solve())

        return Format([unpacked, self.optimized.profile.read_bytes()], damage, use, parse)

    def _in_section(self, name, parse):
        section, data = self.binary.section(name), self.binary.data

        def use(content):
            content = content[: section.size].ljust(section.size, b"\0")
            self._rewrite(data[: section.offset] + content + data[section.offset + section.size :])

        return Format([self.binary.content(section)], damage_bytes, use, parse)

    def _eh_frame(self):
        address = self.binary.section(".eh_frame").address

        def parse(data):
            frame = parse_eh_frame(Reader.over(".eh_frame", data, address))
            for fde in frame.fdes:
                with contextlib.suppress(BoltError):
                    read_rows(frame, fde)

        return self._in_section(".eh_frame", parse)

    def _lsda(self):
        address = self.binary.section(".gcc_except_table").address
        fdes = [fde for fde in read_eh_frame(self.binary).fdes if fde.lsda]

        def parse(data):
            table, section = TypeTable(), Reader.over(".gcc_except_table", data, address)
            for fde in fdes:
                reader = section.at(fde.lsda - address, "the LSDA")
                parse_lsda(reader, fde.start, fde.end, table, is_position_independent=True)

        return self._in_section(".gcc_except_table", parse)

    def _map(self):
        section = self.output.section(".bolt.map")
        packed = self.output.content(section)

        def use(data):
            data, image = pack_map(data), bytearray(self.output.data)
            image[section.offset : section.offset + len(data)] = data
            pipeline.check(self.program, self.write(image))

        def parse(data):
            maps.parse_address_map(Reader.over("the map", pack_map(data)))

        unpacked = UNPACKED + packed[:MAP_HEAD] + lzma.decompress(packed[MAP_HEAD:])
        return Format([packed, unpacked], damage_bytes, use, parse)

    def _elf(self):
        flags = "-fno-pie", "-no-pie", "-Wl,--emit-relocs"
        fixed = build(PROGRAMS / "assorted.cpp", self.directory / "fixed", *flags).read_bytes()
        seeds = [self.binary.data, fixed, without_sections(self.binary.data), self.output.data]
        spans = {}
        for seed, twin in zip(seeds, [*seeds[:2], seeds[0], seeds[3]]):
            binary = parse_binary(self.program, twin)
            header, dynamic = binary.header, binary.segment(c.PT_DYNAMIC)
            tables = [(0, header.size), (dynamic.offset, dynamic.file_size)]
            tables.append((header.segment_table, header.segment_count * SEGMENT_HEADER.size))
            if seed is twin:
                tables += [(header.section_table, header.section_count * SECTION_HEADER.size)] * 2
            sections = [s for s in binary.sections if s.file_size and (seed is twin or s.is_loaded)]
            spans[seed] = 4 * tables + [(s.offset, s.size) for s in sections]

        def use(data):
            if maps.MAP_MAGIC in data:
                pipeline.check(self.program, self.write(data))
            else:
                self._rewrite(data)

        return Format(seeds, lambda seed, rng: damage_bytes(seed, rng, spans[seed]), use)

    def _rewrite(self, data):
        """Optimizing includes the verifier."""
        path, options = self.write(data), InstrumentOptions(counter_file=self.directory / "counts")
        with contextlib.suppress(BoltError):
            pipeline.instrument(path, self.result, options)
        pipeline.optimize(path, self.fdata, self.result, OptimizeOptions(ignore_build_id=True))
