"""Inputs that are damaged, unusual or mistaken, and what the commands say and do about each."""

import os
import re
import resource
import signal
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import perf_builder as pb
import pytest
from damage import Samples, without_sections
from toolchain import HAZARDS, PROGRAMS, build, instrument, optimize, run, symbols, tool, train

import bolt_py
from bolt_py import pipeline
from bolt_py.cli import bolt, perf2bolt
from bolt_py.elf import constants as c
from bolt_py.elf.binary import read_binary
from bolt_py.elf.eh_frame import read_eh_frame
from bolt_py.elf.headers import SECTION_HEADER
from bolt_py.elf.relocations import RELA
from bolt_py.elf.symbols import SYMBOL
from bolt_py.options import InstrumentOptions
from bolt_py.profile.formats.counter_file import HEADER, Shape

ASSORTED = PROGRAMS / "assorted.cpp"


class Said(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture
def output(tmp_path):
    """In a directory of its own, so that a leftover of any name shows."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "result"


@pytest.fixture
def call(capsys, output):
    def call(*words, command=bolt):
        status = command.main([*map(str, words), "-o", str(output)])
        return Said(status, *capsys.readouterr())

    return call


@pytest.fixture
def refused(call, output):
    def refused(*words, saying, **options):
        said = call(*words, "-q", **options)
        assert said.status != 0 and said.out == ""
        assert re.fullmatch(rf"\w+: error: .*{saying}.*\n", said.err)
        assert list(output.parent.iterdir()) == []
        return said.err

    return refused


def overwrite(path, offset, content):
    data = path.read_bytes()
    path.write_bytes(data[:offset] + content + data[offset + len(content) :])


def copy_of(data, directory):
    path = directory / "app"
    path.write_bytes(data)
    path.chmod(0o755)
    return path


def change_section(path, name, **changes):
    binary = read_binary(path)
    section = binary.section(name)
    at = binary.header.section_table + SECTION_HEADER.size * binary.sections.index(section)
    overwrite(path, at + 4, replace(section, **changes).pack(0)[4:])


def assert_left_alone(program, profile, name, reason):
    """Both tools leave this function alone and say why, and their outputs are right."""
    options = InstrumentOptions(counter_file=program.with_name("counts"))
    counted = pipeline.instrument(program, program.with_name("counting"), options)
    optimized = optimize(program, profile)
    assert [f.name for f in counted.left_alone if re.search(reason, f.reason)] == [name]
    assert re.search(reason, optimized.function(name).reason)
    assert optimized.function("main").new_address and not optimized.function(name).new_address
    for path in (program.with_name("counting"), optimized.path):
        address = symbols(program)[name]
        assert read_binary(path).read(address, 4) == read_binary(program).read(address, 4)
    return optimized


@pytest.mark.parametrize("command", [perf2bolt, bolt])
@pytest.mark.parametrize(
    "warning",
    ["BUILD_ID.*build id could not be checked", "cut short", "data size is 0", r"3 of \d+ samples"],
)
def test_damaged_recording_is_used_with_a_warning(samples, call, output, command, warning):
    event = pb.Event(pb.PLAIN | pb.CALLCHAIN | pb.BRANCH_STACK)
    records, ids = samples.perf_records(event), {str(samples.program): samples.binary.build_id}
    sound = pb.file_format([event], records, ids)
    end = sum(struct.unpack_from("<QQ", sound, 40))
    damaged = {
        "BUIL": sound[:end] + pb.words(0x50000100000001, 0xFFFFFFFF) + sound[end + 16 :],
        "cut ": pb.file_format([event], records + records[-1:], ids)[: end + 20],
        "data": sound[:48] + bytes(8) + sound[56:end],
        "3 of": pb.file_format([event], records + [event.sample()] * 3, ids),
    }[warning[:4]]
    results = []
    for data in (sound, damaged):
        flag = "-p" if command is perf2bolt else "-data"
        said = call(samples.program, flag, samples.write(data), command=command)
        results.append((said.status, output.read_bytes()))
    assert results[0] == results[1] and said.status == 0
    assert len(re.findall(f"warning: .*{warning}", said.err)) == 1


@pytest.mark.parametrize("fault", ["pointer outside", "cut short"])
def test_bad_lsda(samples, tmp_path, fault):
    program, start = copy_of(samples.binary.data, tmp_path), symbols(samples.program)["catcher"]
    fde = next(fde for fde in read_eh_frame(samples.binary).fdes if fde.start == start)
    if fault == "pointer outside":
        at = samples.binary.section(".eh_frame").offset + fde.program[0] - 4
        overwrite(program, at, struct.pack("<i", 0x100000))
        reason = r"bad LSDA \(the LSDA at 0x\w+ lies outside"
    else:
        table = samples.binary.section(".gcc_except_table")
        change_section(program, table.name, size=fde.lsda - table.address + 6)
        reason = r"bad LSDA \(.*(needs \d+ bytes|lies outside)"
    optimized = assert_left_alone(program, samples.fdata, "catcher", reason)
    if fault == "cut short":  # The unwinder reads no section headers, so the input still works.
        optimized.assert_same()


def test_an_unwind_record_that_cannot_be_read(samples, tmp_path):
    program, section = copy_of(samples.binary.data, tmp_path), samples.binary.section(".eh_frame")
    fde = next(
        f for f in read_eh_frame(samples.binary).fdes if f.start == symbols(program)["spare"]
    )
    overwrite(program, section.offset + fde.offset + 16, b"\x7f")
    optimized = optimize(program, samples.fdata)
    assert "1 unwind records were passed over" in optimized.result.warnings[0]
    optimized.assert_same()


def test_data_inside_code_gets_one_line(call, output, tmp_path):
    names = [f"table_{number}" for number in range(12)]
    source = '#include "hazard.h"\n'
    for name in names:
        source += rf"""
            u64 {name}(void);
            ASM("func {name}; mov 1f(%rip), %rax; ret;"
                "1: .quad 0x06e9c3900f0f1234; endfunc {name}");
        """
    source += f"static void run(int eval) {{ note({' + '.join(f'{n}()' for n in names)}); }}"
    program = build(source, tmp_path / "app")
    profile = tmp_path / "app.fdata"
    profile.write_text("".join(f"0 [unknown] 0 1 {name} 0 0 1\n" for name in names))
    with profile.open("a") as file:
        file.write("0 [unknown] 0 1 main 0 0 1000000\n")
    counting = "-instrument", f"-instrumentation-file={tmp_path}/counts"
    for words in (counting, ("-data", profile)):
        said = call(program, *words)
        assert said.status == 0 and "warning" not in said.err
        (line,) = (line for line in said.out.splitlines() if re.search("data .*inside", line))
        assert " 12 " in line
        assert run(output).stdout == run(program).stdout


@pytest.mark.parametrize("fault", ["disagrees", "outside"])
def test_bad_relocation(tmp_path, fault):
    program = build(ASSORTED, tmp_path / "app", "-Wl,--emit-relocs")
    profile, binary, named = tmp_path / "app.fdata", read_binary(program), symbols(program)
    bolt_py.merge([train(program)], profile)
    section = binary.section(".rela.text")
    rows = np.frombuffer(binary.content(section), RELA).copy()
    is_in_catcher = (rows["place"] > named["catcher"]) & (rows["place"] < named["unused"])
    victim = np.flatnonzero(is_in_catcher)[0]
    if fault == "disagrees":
        rows["addend"][victim] += 1
    else:
        rows["place"][victim] = 1 << 40
    overwrite(program, section.offset, rows.tobytes())
    name = "catcher" if fault == "disagrees" else "thrower"  # The caller, or else the callee.
    assert_left_alone(program, profile, name, "a relocation disagrees").assert_same()


def test_no_room_within_reach(refused, samples, tmp_path, monkeypatch):
    source = 'asm(".section .lbss, \\"awl\\", @nobits; .zero 3 << 30; .text"); int main() {}'
    program = build(source, tmp_path / "app")
    monkeypatch.setattr(pipeline, "read_program", lambda *_: pytest.fail("the long work started"))
    binary = read_binary(program)
    code = f"{binary.code_areas[0].address:#x}-{binary.code_areas[-1].end:#x}"
    for words in (["-instrument"], ["-data", samples.fdata]):
        refused(program, *words, saying=f"no room .* 2 GiB of the code at {code}.* 0xc00")


def test_far_segments_leave_room_for_counters(tmp_path):
    flags = "-fno-pie", "-no-pie", "-Wl,--section-start=.far=0x90000000"
    program = build(HAZARDS / "far_segments.c", tmp_path / "app", *flags)
    instrumented, _ = instrument(program)
    assert run(instrumented, "eval").stdout == run(program, "eval").stdout
    assert read_binary(instrumented).loads[-1].address == 0x90000000


def test_entry_point_outside_every_section(tmp_path):
    (tmp_path / "boot.s").write_text(
        '.section .boot, "ax"; .globl boot; boot: jmp _start; .section .note.GNU-stack\n'
    )
    program = build(ASSORTED, tmp_path / "app", tmp_path / "boot.s", "-Wl,-e,boot")
    change_section(program, ".boot", type=c.SHT_NULL, flags=0, address=0, offset=0, size=0)
    optimized = optimize(program)
    assert optimized.function("main").new_address
    assert read_binary(optimized.path).header.entry == read_binary(program).header.entry
    optimized.assert_same()


def test_no_section_headers(samples, tmp_path):
    optimized = optimize(copy_of(without_sections(samples.binary.data), tmp_path))
    assert optimized.result.coverage > 0.99
    optimized.assert_same()


@pytest.mark.parametrize("kind", ["counters", "fdata", "perf.data"])
def test_profile_of_another_program(samples, refused, tmp_path, kind):
    other = build(HAZARDS / "tiny_functions.c", tmp_path / "other")
    profile = {"counters": samples.optimized.profile, "fdata": samples.fdata}.get(kind)
    recording = pb.file_format([pb.Event()], samples.perf_records(pb.Event()))
    refused(other, "-data", profile or samples.write(recording), saying="another program")


@pytest.mark.parametrize("kind", ["counters", "perf.data"])
def test_profile_of_another_build(samples, refused, call, output, tmp_path, kind):
    source = tmp_path / "app.cpp"
    source.write_text(ASSORTED.read_text().replace("0x54321", "0x54322"))
    rebuilt, profile = build(source, tmp_path / "app", "-pie", "-fPIE"), samples.optimized.profile
    if kind == "perf.data":
        ids = {str(samples.program): samples.binary.build_id}
        profile = samples.write(pb.file_format([pb.Event()], samples.perf_records(pb.Event()), ids))
    refused(rebuilt, "-data", profile, saying="another build.*-ignore-build-id")
    assert call(rebuilt, "-data", profile, "-ignore-build-id").status == 0
    assert run(output).stdout == run(rebuilt).stdout


def test_partly_stale_profile(samples, tmp_path):
    source, profile = tmp_path / "app.cpp", tmp_path / "app.fdata"
    source.write_text(ASSORTED.read_text().replace("if (x % 3 == 0)", "if (x % 12345 > total)"))
    bolt_py.merge([samples.optimized.profile], profile)
    optimized = optimize(build(source, tmp_path / "app", "-pie", "-fPIE"), profile)
    stale = [f for f in optimized.result.functions if "does not fit" in f.reason]
    assert [f.name for f in stale] == ["pick"] and optimized.function("main").new_address
    assert optimized.result.stale_share == pytest.approx(stale[0].share, abs=0.001)
    (warning,) = optimized.result.warnings
    assert f"{optimized.result.stale_share:.1%} of the profile does not fit" in warning
    optimized.assert_same()


def with_header(data, machine, bits=64, order="<"):
    ident = bytes([bits // 32, 1 + (order == ">")])
    return data[:4] + ident + data[6:18] + struct.pack(f"{order}H", machine) + data[20:]


NOT_FOR_US = {
    "already optimized": lambda s: s.output.data,
    "already instrumented": lambda s: Path(f"{s.program}.inst").read_bytes(),
    "No such file": lambda s: None,
    "the file is empty": lambda s: b"",
    "not an ELF file": lambda s: b"#!/bin/sh\nexec true\n",
    "the ELF header needs 64 bytes": lambda s: s.binary.data[:30],
    r"needs \d+ bytes|lies outside": lambda s: s.binary.data[:9000],
    "a kernel image": lambda s: s.binary.data[:1].ljust(0x202, b"\0") + b"HdrS",
    "an object file": lambda s: s.binary.data[:16] + b"\1" + s.binary.data[17:],
    "a core dump": lambda s: s.binary.data[:16] + b"\4" + s.binary.data[17:],
    "built for AArch64": lambda s: with_header(s.binary.data, 183),
    "built for 32-bit x86": lambda s: with_header(s.binary.data, 3, 32),
    "built for the x32 ABI": lambda s: with_header(s.binary.data, 62, 32),
    "built for s390": lambda s: with_header(s.binary.data, 22, order=">"),
}


@pytest.mark.parametrize("message", NOT_FOR_US)
def test_wrong_kind_of_file(samples, refused, tmp_path, message):
    path, saying = tmp_path / "app", f"app.*({message})"
    if (data := NOT_FOR_US[message](samples)) is not None:
        path.write_bytes(data)
    refused(path, "-instrument", saying=saying)
    refused(path, "-data", samples.fdata, saying=saying)
    if message != "already optimized":  # Recordings of an optimized file are converted.
        refused(path, "-p", samples.fdata, saying=saying, command=perf2bolt)


def test_a_directory_as_input(samples, refused):
    refused(samples.directory, "-instrument", saying="-instrument takes one file")
    refused(samples.program, "-data", samples.directory, saying="directory")


def test_our_output_is_known_after_strip(samples, refused, tmp_path):
    run(tool("strip"), samples.optimized.path, "-o", tmp_path / "app")
    refused(tmp_path / "app", "-data", samples.fdata, saying="already optimized")


@pytest.mark.parametrize("mark", ["section", "note"])
def test_go_binary(refused, tmp_path, mark):
    """The note is still there when the section headers are not."""
    marks = {
        "section": r".section .gopclntab, \"a\"; .long 0xfffffff1",
        "note": r".section .note.go.buildid, \"a\", @note; .balign 4; .long 4, 4, 4, 0x6f47, 0",
    }
    program = build(f'asm("{marks[mark]}; .text"); int main() {{}}', tmp_path / "app")
    if mark == "note":
        program.write_bytes(without_sections(program.read_bytes()))
    refused(program, "-instrument", saying="a Go binary")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\x7fELF\2\1", "not a profile"),
        (b"\xff\0", ":1: "),
    ],
)
def test_wrong_kind_of_profile(samples, refused, tmp_path, content, message):
    if content is not None:
        (tmp_path / "profile").write_bytes(content)
    refused(samples.program, "-data", tmp_path / "profile", saying=f"profile.*{message}")


@pytest.mark.parametrize("table", [".symtab", ".shstrtab"])
def test_names_that_share_one_long_string(samples, refused, tmp_path, table):
    """Read one by one, the names in this small file would fill gigabytes."""
    binary, count, long_name = samples.binary, 50_000, b"x" * 60_000 + b"\0"
    program, end = copy_of(binary.data + long_name, tmp_path), len(binary.data) + len(long_name)
    if table == ".symtab":
        entries = np.zeros(count, SYMBOL)
        entries["section"] = entries["value"] = 1
        overwrite(program, end, entries.tobytes())
        change_section(program, ".symtab", offset=end, size=entries.nbytes)
        change_section(program, ".strtab", offset=len(binary.data), size=len(long_name))
    else:
        names = replace(binary.section(table), offset=len(binary.data), size=len(long_name))
        overwrite(program, end, names.pack(0) * count)
        overwrite(program, 0x28, pb.words(end))
        overwrite(program, 0x3C, struct.pack("<H", count))
    refused(program, "-instrument", saying="names (add up to|are above the limit)")


@pytest.mark.parametrize("length", [1 << 16, 70_000])
def test_the_longest_name(call, refused, tmp_path, length):
    name = "x" * length
    program = build(f"int {name}(int x) {{ return x * 77777; }} int main() {{}}", tmp_path / "app")
    if length > 1 << 16:
        refused(program, "-instrument", saying="name has 70,000 bytes; the limit is 64 KiB")
    else:
        (tmp_path / "profile").write_text(f"no_lbr\n1 {name} 0 10000\n")
        assert call(program, "-data", tmp_path / "profile").status == 0


@pytest.mark.parametrize(("offset", "count"), [(0x38, 1001), (0x3C, 65001), (0x3C, 0)])
def test_too_many_headers(samples, refused, tmp_path, offset, count):
    """A count of 0 says that the true one is in the first section header."""
    program = copy_of(samples.binary.data + bytes(5 << 20), tmp_path)
    overwrite(program, offset, struct.pack("<H", count))
    refused(program, "-instrument", saying="headers of .*limit: (1000|65000)")


def test_too_large_a_file(samples, refused, tmp_path):
    program = copy_of(samples.binary.data, tmp_path)
    os.truncate(program, (16 << 30) + 1)
    refused(program, "-instrument", saying="limit of 16 GiB")


def test_kernel_image(call, tmp_path):
    flags = "-nostdlib", "-static", "-fno-pie", "-Wl,-Ttext-segment=0xffffffff81000000"
    said = call(build("void _start(void) {}", tmp_path / "app", *flags), "-instrument")
    assert said.status == 3 and "a kernel image" in said.err


def test_code_without_names_or_unwind_tables(refused, tmp_path):
    source = 'asm(".fill 1 << 21, 1, 0xc3"); int main() {}'
    program = build(source, tmp_path / "app", "-rdynamic")
    run(tool("strip"), "-R", ".eh_frame", "-R", ".eh_frame_hdr", program)
    refused(program, "-instrument", saying="no .eh_frame, and its symbols cover 0.0% of its code")


@pytest.mark.parametrize("flag", ["-Wl,-z,rel", "-Wl,--pack-dyn-relocs=android"])
def test_foreign_dynamic_relocations(refused, tmp_path, flag):
    program = build("int main() {}", tmp_path / "app", flag, linker="lld")
    refused(program, "-instrument", saying="(REL|Android's packed) dynamic relocations")


def test_counts_that_overflow_when_banks_are_added(samples, refused):
    data = samples.optimized.profile.read_bytes()
    shape = Shape(*HEADER.unpack_from(data)[5:8])
    bank = pb.words(1 << 56).ljust(shape.bank_size, b"\0")
    profile = samples.write(data[: shape.first_bank] + bank * 256)
    refused(samples.program, "-data", profile, saying="above the limit")


def test_full_disk(samples, output):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    output.write_text("an earlier output")
    done = run(
        *(tool("bolt"), samples.program, "-data", samples.fdata, "-q", "-o", output),
        check=False,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert done.returncode == 1
    assert done.stderr == f"bolt: error: {output}: cannot write: File too large\n"
    assert [path.read_text() for path in output.parent.iterdir()] == ["an earlier output"]


def test_ctrl_c_while_reading(samples, output, tmp_path):
    os.mkfifo(tmp_path / "profile")
    with (
        subprocess.Popen(
            [tool("bolt"), samples.program, "-data", tmp_path / "profile", "-q", "-o", output],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        (tmp_path / "profile").open("wb"),  # Returns once the command has opened it too.
    ):
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=300)[1] == b"bolt: error: stopped by SIGINT\n"
    assert process.returncode in (130, -signal.SIGINT)
    assert list(output.parent.iterdir()) == []


def test_ctrl_c_while_writing(samples, refused, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(Path, "replace", lambda *_: signal.raise_signal(signal.SIGINT))
    refused(samples.program, "-data", samples.fdata, saying="stopped by SIGINT")
