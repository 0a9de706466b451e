"""Outputs under other loaders and C libraries, and inputs that other tools have edited."""

import os
import shutil
import struct
import zipfile
from dataclasses import replace

import pytest
from damage import without_sections
from toolchain import PROGRAMS, build, instrument, optimize, run, symbols, tool

from bolt_py import pipeline
from bolt_py.elf import constants as c
from bolt_py.elf.binary import read_binary
from bolt_py.elf.headers import SECTION_HEADER
from bolt_py.elf.relocations import read_static_relocations
from bolt_py.elf.symbols import read_symbols
from bolt_py.errors import VerificationError

HOT = """
#include <stdio.h>
__attribute__((noipa)) long hot(long x) { return x % 3 ? x * 5 : x / 7; }
long work(void) { long sum = 0; for (long i = 0; i < 1000; i++) sum += hot(i); return sum; }
"""
PLAIN = HOT + 'int main(void) { printf("%ld\\n", work()); }'


def optimize_and_run(program, *arguments, **options):
    """Both outputs behave as the input does."""
    counting, counters = instrument(program)
    assert run(counting, *arguments).stdout == run(program, *arguments).stdout
    optimized = optimize(program, counters, **options)
    assert optimized.result.coverage > 0.5
    optimized.assert_same(*arguments)
    return optimized


def assert_survives_strip(optimized, tools=("strip", "llvm-strip", "eu-strip")):
    for name in tools:
        stripped = optimized.path.with_name(f"by-{name}")
        assert run(tool(name), optimized.path, "-o", stripped).stderr == ""
        assert run(stripped).stdout == run(optimized.original).stdout
        pipeline.check(optimized.original, stripped)


@pytest.mark.parametrize("flags", [["-static"], ["-static", "-Wl,-z,noseparate-code"], []])
def test_musl(tmp_path, flags):
    program = build(PLAIN, tmp_path / "app", "-Wl,--build-id=none", *flags, compiler="musl-gcc")
    assert_survives_strip(optimize_and_run(program))


OWN_HEADER = (
    HOT
    + """
#include <elf.h>
#include <execinfo.h>
extern const Elf64_Ehdr __ehdr_start;
__attribute__((noipa)) int covered(void) {
    void *frame;
    backtrace(&frame, 1);
    unsigned long pc = (unsigned long)frame, bias = 0, found = 0;
    const Elf64_Phdr *first = (const void *)((const char *)&__ehdr_start + __ehdr_start.e_phoff);
    for (const Elf64_Phdr *at = first; at < first + __ehdr_start.e_phnum; at++) {
        if (at->p_type == PT_LOAD && !at->p_offset) bias = (long)&__ehdr_start - at->p_vaddr;
        if (at->p_type == PT_LOAD) found |= pc - bias - at->p_vaddr < at->p_memsz;
    }
    return found;
}
int main(void) { printf("%ld %d\\n", work(), covered()); }
"""
)


@pytest.mark.parametrize("kind", ["static", "no room"])
def test_the_program_finds_its_headers_through_its_elf_header(tmp_path, kind):
    flag = "-static" if kind == "static" else "-Wl,--build-id=none"
    program = build(OWN_HEADER, tmp_path / "app", flag)
    if kind == "no room":
        binary = read_binary(program)
        data = binary.data[: max(load.offset + load.file_size for load in binary.loads)]
        program.write_bytes(without_sections(data))
    optimized = optimize_and_run(program)
    assert run(optimized.path).stdout.endswith(" 1\n")
    assert optimized.result.coverage == pytest.approx(1, abs=0.01)
    if kind == "static":
        assert_survives_strip(optimized)
    else:
        (warning,) = optimized.result.warnings
        assert warning.endswith("the output must not be stripped")


def test_a_dynamic_loader_suits_old_kernels(tmp_path):
    source = "long zeros[99]; __attribute__((noipa)) long hot(long x) { return zeros[x] + 77777; }"
    source += """
        __attribute__((visibility("hidden"))) void start(void) {
            asm volatile("syscall" :: "a"(60), "D"(hot(98) - 77770));
        }
    """
    flags = "-shared", "-nostdlib", "-fvisibility=hidden", "-Wl,-e,start"
    loader = build(source, tmp_path / "loader", *flags)
    (tmp_path / "profile").write_text("no_lbr\n1 hot/1 0 10000\n1 start/1 0 10000\n")
    optimized = optimize(loader, tmp_path / "profile")
    run(tool("strip"), optimized.path, "-o", tmp_path / "stripped")
    for path in (optimized.path, tmp_path / "stripped"):
        loads = read_binary(path).loads
        assert all(load.file_size == load.memory_size for load in loads)
        assert (loads[-1].address + loads[-1].file_size) % c.PAGE_SIZE == 0
        program = build("int main() {}", tmp_path / "app", f"-Wl,--dynamic-linker={path}")
        assert run(program, check=False).returncode == 7


APPENDED = (
    HOT
    + """
#include <elf.h>
#include <fcntl.h>
#include <unistd.h>
int main(void) {
    long file = open("/proc/self/exe", O_RDONLY), end = lseek(file, 0, SEEK_END), last[2];
    Elf64_Ehdr header;
    pread(file, &header, sizeof header, 0);
    pread(file, last, sizeof last, end - sizeof last);
    long places[] = {last[0], end - last[1], header.e_shoff + header.e_shnum * header.e_shentsize};
    for (int i = 0; i < 3; i++) {
        char text[8] = "";
        pread(file, text, 7, places[i]);
        printf("%s %ld %ld\\n", text, places[i] % 4096, work());
    }
}
"""
)


@pytest.mark.parametrize("flags", [[], ["-s", "-static"], ["-Wl,--emit-relocs", "-static"]])
def test_appended_data_is_found_in_every_way(tmp_path, flags):
    program = build(APPENDED, tmp_path / "app", *flags)
    with program.open("ab") as file:
        file.write(b"payload" * 1000 + struct.pack("<2q", file.tell(), 7016))
    optimized = optimize_and_run(program)
    assert run(optimized.path).stdout.count("payload") == 3
    assert any("7,016 bytes appended" in warning for warning in optimized.result.warnings)

    data = optimized.path.read_bytes()
    assert data.count(b"payload" * 1000) == (1 if "-Wl,--emit-relocs" in flags else 2)
    optimized.path.write_bytes(data.replace(b"payloadp", b"Payloadp", 1))
    with pytest.raises(VerificationError, match="appended"):
        pipeline.check(program, optimized.path)


def test_an_appended_archive(tmp_path):
    program = build(PLAIN, tmp_path / "app")
    with zipfile.ZipFile(program, "a") as archive:
        archive.writestr("name", "content")
    assert zipfile.ZipFile(optimize_and_run(program).path).read("name") == b"content"


@pytest.mark.parametrize("stripped", [False, True])
@pytest.mark.parametrize(("link", "length"), [("-pie", 50), ("-no-pie", 2408)])
def test_after_patchelf(tmp_path, link, length, stripped):
    """With the long path, a table lies across two segments, or after strip in none."""
    program = build(PLAIN, tmp_path / "app", link, "-rdynamic" if link == "-pie" else "-O2")
    run(tool("patchelf"), "--set-rpath", "/" + "0" * length, program)
    if stripped:
        run(tool("strip"), program)
    assert bool(read_binary(program).strays) == (stripped and length > 50)
    assert optimize_and_run(program).result.warnings == ()


def test_sections_between_segments_are_written_once(tmp_path):
    source = PLAIN + r'asm(".pushsection .unloaded; .fill 1 << 20, 1, 7; .popsection");'
    program = build(source, tmp_path / "app")
    run(tool("patchelf"), "--set-rpath", "/opt/lib", program)
    assert optimize_and_run(program).result.output_size < 1.1 * program.stat().st_size


@pytest.mark.parametrize("link", ["-pie", "-no-pie"])
def test_after_lief(tmp_path, link):
    import lief

    program = build(PLAIN, tmp_path / "app", link)
    edited = lief.ELF.parse(program)
    section = lief.ELF.Section(".blob")
    section.content = list(b"blob" * 16)
    edited.add(section, loaded=True)
    edited.add_library("libm.so.6")
    edited.write(str(program))
    optimized = optimize_and_run(program)
    assert optimized.result.warnings == ()
    address = read_binary(program).section(".blob").address
    assert read_binary(optimized.path).read(address, 64) == b"blob" * 16


def test_a_note_that_is_cut_short_and_claims_to_be_loaded_at_zero(tmp_path):
    """As in Node's single executables."""
    source = PLAIN + r'asm(".pushsection .note.x, \"\", @note; .long 31, 0, 1, 0; .popsection");'
    program = build(source, tmp_path / "app", "-no-pie")
    binary = read_binary(program)
    note, data = binary.section(".note.x"), bytearray(binary.data)
    at = binary.header.section_table + SECTION_HEADER.size * binary.sections.index(note)
    data[at + 4 : at + SECTION_HEADER.size] = replace(note, flags=c.SHF_ALLOC).pack(0)[4:]
    program.write_bytes(data)
    output = read_binary(optimize_and_run(program).path)
    assert output.content(output.section(".note.x")) == binary.content(note)


@pytest.mark.parametrize("update", [False, True])
def test_the_tools_of_a_distribution(tmp_path, update):
    program = build(PROGRAMS / "assorted.cpp", tmp_path / "app", "-g", "-Wl,--emit-relocs")
    optimized, copy = optimize(program, update_debug_sections=update), tmp_path / "copy"
    shutil.copy(optimized.path, copy)
    for command in (
        ["debugedit", "-i", "-b", PROGRAMS, "-d", "/usr/src/debug/a/longer/path/than/it/was"],
        ["dwz"],
        ["eu-strip", "-f", tmp_path / "debug"],
        ["patchelf", "--set-rpath", "/opt/lib"],
    ):
        said = run(tool(command[0]), *command[1:], copy).stderr
        assert said == "" or "not beneficial" in said
        assert run(copy).stdout == run(program).stdout
    address = symbols(optimized.path if update else program)["pick"]
    assert "assorted.cpp:" in run(tool("addr2line"), "-e", tmp_path / "debug", hex(address)).stdout


def test_compact_relocations_are_read_and_removed(tmp_path):
    source, found = PLAIN + "long (*pointers[])(long) = {hot, hot};", []
    for flags in ([], ["-Wa,--crel,--allow-experimental-crel"]):
        flags += ["-fno-pie", "-no-pie", "-Wl,--emit-relocs"]
        program = build(source, tmp_path / "app", *flags, compiler="clang", linker="lld")
        binary = read_binary(program)
        static = read_static_relocations(binary, read_symbols(binary, c.SHT_SYMTAB))
        found.append((static.absolute.tolist(), static.wrong.tolist()))
    assert found[0] == found[1] and symbols(program)["pointers"] + 8 in found[1][0]
    assert any(section.type == c.SHT_CREL for section in binary.sections)
    output = read_binary(optimize_and_run(program).path)
    assert not any(section.type == c.SHT_CREL for section in output.sections)


@pytest.mark.parametrize(
    ("flags", "word"), [(["-Wa,--gsframe"], ".sframe"), (["-pg", "-s"], "gprof")]
)
def test_a_table_of_addresses_is_named(tmp_path, monkeypatch, flags, word):
    monkeypatch.chdir(tmp_path)
    source = PLAIN.replace("noipa", "noipa, no_instrument_function")
    program = build(source, tmp_path / "app", *flags)
    assert sum(word in warning for warning in optimize(program).result.warnings) == 1


def test_the_c_library_under_valgrind(tmp_path):
    """It replaces `malloc` and the string functions by their symbols, in copies too."""
    source = """
        #include <stdlib.h>
        #include <string.h>
        int main(int count, char **words) { free(realloc(strdup(*words), strlen(*words) + 99)); }
    """
    program = build(source, tmp_path / "app", "-fno-builtin")
    library = tmp_path / "libc"
    shutil.copy(run(tool("gcc"), "-print-file-name=libc.so.6").stdout.strip(), library)
    rows = run(tool("nm"), "-D", "--without-symbol-versions", library).stdout.splitlines()
    hot = {"malloc", "free", "realloc", "strdup", "strlen", "strnlen", "memcpy"}
    samples = [f"S {row.split()[0]} 1000\n" for row in rows if row.split()[-1] in hot]
    (tmp_path / "samples").write_text("".join(samples))
    run(tool("perf2bolt"), library, "-pa", "-p", tmp_path / "samples", "-o", tmp_path / "profile")
    optimized = optimize(library, tmp_path / "profile")
    assert optimized.result.functions_moved >= 5
    optimized.path.rename(tmp_path / "libc.so.6")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    run(tool("valgrind"), "-q", "--error-exitcode=9", program, env=environment)
