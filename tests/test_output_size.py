"""Tables that leave the file, names for `dladdr`, and the size after strip."""

import re
import struct
from dataclasses import replace

import pytest
from test_loaders import assert_survives_strip
from toolchain import build, optimize, run, symbols, tool

from bolt_py import pipeline
from bolt_py.elf import constants as c
from bolt_py.elf.binary import read_binary
from bolt_py.elf.eh_frame import parse_eh_frame
from bolt_py.elf.old_unwind import move_records, read_old_unwind, restore_search_table
from bolt_py.elf.stripping import stripped_size
from bolt_py.emit.file_plan import fixed_growth
from bolt_py.errors import VerificationError
from bolt_py.lift.program import read_program
from bolt_py.safety.data_uses import DataUses
from bolt_py.workers import Workers

# 1,200 exported functions that never run make the tables large.
SOURCE = r"""
#include <dlfcn.h>
#include <execinfo.h>
#include <stdio.h>
#define KEEP extern "C" __attribute__((noipa))
asm(".pushsection .text; .macro filler; .globl f\\@; .type f\\@, @function; f\\@: .cfi_startproc;"
    "ret; .cfi_endproc; .size f\\@, 1; .endm; .rept 1200; filler; .endr; .popsection");
KEEP void show(const char *what) {
    Dl_info info;
    void *frames[2];
    backtrace(frames, 2);
    dladdr(frames[1], &info);
    if (what) printf("%s in %s\n", what, info.dli_sname);
}
KEEP long thrower(long x) { if (x % 4 == 1) throw x; return x; }
KEEP long hot(long x) {
    show(x ? 0 : "hot");
    if (x == 1234567) show("cold"), puts("rare");
    try { return thrower(x) + 1; } catch (long y) { return y * 3; }
}
int main(int count, char **) {
    long sum = count > 1 ? hot(1234567) : 0;
    for (long i = 0; i < 50; i++) sum += hot(i);
    printf("%ld %d %p\n", sum, dlsym(RTLD_DEFAULT, "hot") == (void *)hot, dlsym(RTLD_DEFAULT, ""));
}
"""
LIBRARY = "KEEP long hot(long x) { return x * 77777; }"
LINKS = {
    "bfd": ["-pie"],
    "bfd fixed": ["-no-pie", "-fno-pie", "-Wl,--emit-relocs"],
    "gold": ["-Wl,--hash-style=sysv"],
    "lld": ["-Wl,--hash-style=both"],
    "mold": [],
}


def build_large(directory, *flags, linker=None, more=""):
    (directory / "app.cpp").write_text(SOURCE + more)
    return build(directory / "app.cpp", directory / "app", "-rdynamic", *flags, linker=linker)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    done = {}

    def built(link):
        if link not in done:
            directory = tmp_path_factory.mktemp("large")
            done[link] = optimize(build_large(directory, *LINKS[link], linker=link.split()[0]))
        return done[link]

    return built


@pytest.mark.parametrize("link", LINKS)
def test_dead_tables_leave_the_file(built, link):
    optimized = built(link)
    original, output = read_binary(optimized.original), read_binary(optimized.path)
    frame, table = original.section(".eh_frame"), original.section(".eh_frame_hdr")
    for section in (frame, table, original.section(".dynsym")):
        assert output.offset_of(section.end - 1) is None
    old = read_old_unwind(output)
    copy = output.reader(output.section(".eh_frame").address, "the copy").sub(old.frame_size, "it")
    records = move_records(parse_eh_frame(copy), old.frame_address)
    assert records.ljust(frame.size, b"\0") == original.content(frame)
    assert restore_search_table(output, old).ljust(table.size, b"\0") == original.content(table)
    optimized.assert_same("eval")
    assert_survives_strip(optimized)


@pytest.mark.parametrize("link", LINKS)
def test_sizes_after_strip_are_predicted(built, link, tmp_path):
    optimized, sizes = built(link), []
    for path in (optimized.original, optimized.path):
        run(tool("strip"), path, "-o", tmp_path / "stripped")
        sizes.append((tmp_path / "stripped").stat().st_size)
        assert stripped_size(read_binary(path)) == pytest.approx(sizes[-1], abs=200)
    bound = fixed_growth(read_program(read_binary(optimized.original), Workers(1)))
    assert sizes[1] - sizes[0] - 2000 <= bound <= 6 * c.PAGE_SIZE  # The new code takes the 2,000.


def test_gdb_unwinds_old_and_new_code(built):
    commands = "-ex", "break thrower", "-ex", "run", "-ex", "backtrace"
    said = run(tool("gdb"), "-nx", "-batch", *commands, built("bfd").path).stdout
    frames = [line.split()[3] for line in said.splitlines() if line.startswith("#")]
    assert [re.match(r"\w+", name)[0] for name in frames] == ["thrower", "hot", "main"]


REFERS = {
    "by code": 'asm(".pushsection .text; .type g, @function; g: lea mark(%rip), %rax; ret;'
    '.size g, . - g; .popsection");',
    "by data": 'asm(".pushsection .data; .balign 8; .quad mark; .popsection");',
}


@pytest.mark.parametrize("link", ["-pie", "-no-pie"])
@pytest.mark.parametrize("way", REFERS)
def test_tables_stay_if_the_program_refers_to_them(tmp_path, monkeypatch, way, link):
    program = build_large(tmp_path, link, "-Wl,--defsym=mark=ADDR(.eh_frame)", more=REFERS[way])
    optimized = optimize(program)
    original, output = read_binary(program), read_binary(optimized.path)
    frame = original.section(".eh_frame")
    assert output.read(frame.address, frame.size) == original.content(frame)
    monkeypatch.setattr(DataUses, "refers_to", lambda *_: False)
    with pytest.raises(VerificationError, match="refers to this table"):
        optimize(program, optimized.profile)


@pytest.mark.parametrize("link", LINKS)
def test_dladdr_names_copies_and_linkers_see_no_change(built, link):
    optimized = built(link)
    assert optimized.function("hot").new_address
    assert "cold in hot\nrare\nhot in hot\n" in run(optimized.path, "eval").stdout
    for name in ("nm", "llvm-nm"):
        before, after = (
            run(tool(name), "-D", path) for path in (optimized.original, optimized.path)
        )
        assert before.stdout == after.stdout and not after.stderr


def test_a_library_keeps_its_name_where_old_ldconfig_looks(tmp_path):
    (tmp_path / "lib.cpp").write_text(SOURCE.partition("KEEP void show")[0] + LIBRARY)
    library = build(tmp_path / "lib.cpp", tmp_path / "lib", "-shared", "-Wl,-soname,libhot.so")
    (tmp_path / "profile").write_text("no_lbr\n1 hot 0 10000\n")
    output = optimize(library, tmp_path / "profile").path.rename(tmp_path / "libhot.so")
    binary = read_binary(output)
    assert binary.section(".bolt.dynsym") and read_old_unwind(binary)
    assert binary.section(".dynstr").offset == binary.dynamic[c.DT_STRTAB]
    source = "long hot(long); int main(void) { return hot(3) != 3 * 77777; }"
    run(build(source, tmp_path / "app", output, f"-Wl,-rpath,{tmp_path}"))


def test_dladdr_of_musl(tmp_path):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(int count, char **words) {
            Dl_info info;
            dladdr(main, &info);
            dladdr((char *)info.dli_fbase + (count > 1 ? atol(words[1]) : 0), &info);
            puts(info.dli_sname ? info.dli_sname : "");
            return dlsym(RTLD_DEFAULT, "main") != main;
        }
    """
    flags = "-rdynamic", "-Wl,--hash-style=both", "-fno-reorder-functions"
    program = build(source, tmp_path / "app", *flags, compiler="musl-gcc")
    optimized = optimize(program)
    assert run(optimized.path, optimized.function("main").new_address + 1).stdout == "main\n"


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("hash", "could find another symbol"),
        ("name", "name of another function"),
        ("value", "out of place"),
        ("record", "cannot be restored"),
        ("segment", ".rodata at .* is not mapped"),
    ],
)
def test_the_verifier_finds(built, tmp_path, fault, problem):
    optimized = built("bfd")
    output = read_binary(optimized.path)
    data, names = bytearray(output.data), output.section(".bolt.dynsym").offset
    if fault == "hash":
        hashes = output.section(".gnu.hash")
        data[hashes.offset + hashes.size - 1] = 0x12
    elif fault == "name":
        struct.pack_into(
            "<I", data, names, output.content(output.section(".dynstr")).index(b"f77\0")
        )
    elif fault == "value":
        struct.pack_into("<Q", data, names + 8, symbols(optimized.original)["hot"])
    elif fault == "record":
        data[output.section(".bolt.old_unwind").offset + 8] ^= 8
    else:
        load = next(s for s in output.loads if s.address == output.section(".rodata").address)
        data = data.replace(load.pack(), replace(load, file_size=4, memory_size=4).pack())
        index = output.sections.index(output.section(".rodata"))
        struct.pack_into("<Q", data, output.header.section_table + 64 * index + 32, 4)
    (tmp_path / "new").write_bytes(data)
    with pytest.raises(VerificationError, match=problem):
        pipeline.check(optimized.original, tmp_path / "new")
