"""gdb, valgrind, perf and crash logs must name moved code as they name the original's."""

import lzma
import re
import shutil
import zlib
from collections import Counter

import pytest
import toolchain
from toolchain import PROGRAMS, run, symbols, tool

import bolt_py
from bolt_py.elf import debug_file
from bolt_py.elf.binary import read_binary

SOURCE = PROGRAMS / "crashing.c"
FRAMES = [
    (name, f"crashing.c:{number}")
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    for name in re.findall(r"MARK (\w+)", line)
]
NAMES = [name for name, _ in FRAMES]
inlining = pytest.mark.parametrize("inline", [False, True])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    program = toolchain.build(
        SOURCE, tmp_path_factory.mktemp("tools") / "app", "-g", "-fno-omit-frame-pointer"
    )
    return program, toolchain.train(program)


@pytest.fixture
def app(trained, tmp_path):
    return shutil.copy(trained[0], tmp_path / "app")


def optimize(program, profile, **options):
    done = toolchain.optimize(program, profile, **options)
    assert all(done.function(name).new_address for name in NAMES[1:])
    if "inline" in options:
        assert (done.result.calls_inlined >= 2) == options["inline"]
    return done


def split(program):
    """As distributions do."""
    debug = program.with_name(f"{program.name}.debug")
    run(tool("objcopy"), "--only-keep-debug", "--compress-debug-sections", program, debug)
    run(tool("objcopy"), "--strip-all", f"--add-gnu-debuglink={debug}", program)
    return debug


def gdb(program, *commands):
    words = [word for command in commands for word in ("-ex", command)]
    return run(tool("gdb"), "-nx", "-batch", "-iex", "set auto-solib-add off", *words, program)


def frames_in(output):
    found = re.findall(
        r"^#\d+ +(?:0x\w+ in )?(\S+) \(.*\)(?: at \S*?([^/\s]+:\d+))?$", output, re.M
    )
    return list(dict.fromkeys(found))


def frames_of_core(program):
    core = f"{program}.core"
    crash = gdb(program, "run crash", f"gcore {core}", "print (char *) $pc - (char *) &table")
    assert "SIGSEGV" in crash.stdout
    return frames_in(gdb(program, f"core {core}", "bt").stdout)


@inlining
def test_a_core_dump_has_its_lines_through_a_new_debug_file(app, trained, inline):
    old_debug = split(app)
    before = old_debug.read_bytes()
    done = optimize(app, trained[1], update_debug_sections=True, inline=inline)
    assert not done.result.warnings and old_debug.read_bytes() == before
    output, new_debug = read_binary(done.path), app.with_name("app.bolt.debug")
    link = new_debug.name, zlib.crc32(new_debug.read_bytes())
    assert debug_file.read_debug_link(output) == link
    assert output.build_id.hex() in run(tool("readelf"), "-n", new_debug).stdout
    assert "inner" not in run(tool("nm"), done.path, check=False).stdout
    old_debug.unlink()
    assert frames_of_core(done.path) == FRAMES


def test_a_debug_file_that_dwz_has_shared_out(app, trained):
    twin = shutil.copy(app, app.with_name("twin"))
    run(tool("dwz"), "-m", "common", "-r", app, twin, cwd=app.parent)
    (app.parent / ".debug").mkdir()
    run(tool("eu-strip"), "-f", app.with_name("app.debug"), app)
    for name in ("app.debug", "common"):
        (app.parent / name).rename(app.parent / ".debug" / name)
    done = optimize(app, trained[1], update_debug_sections=True)
    assert not done.result.warnings
    assert frames_of_core(done.path) == FRAMES


def test_a_debug_file_is_found_by_build_id_and_gives_names(app, trained, tmp_path, monkeypatch):
    digits = read_binary(app).build_id.hex()
    place = tmp_path / "root" / ".build-id" / digits[:2] / f"{digits[2:]}.debug"
    place.parent.mkdir(parents=True)
    split(app).rename(place)
    monkeypatch.setattr(debug_file, "DEBUG_ROOT", tmp_path / "root")
    done = optimize(app, trained[1], skip_functions=("inner",))
    assert not done.function("inner").new_address
    assert "-update-debug-sections" in done.result.warnings[0]
    assert not read_binary(done.path).section(".gnu_debuglink")
    assert symbols(done.path)["outer"] == done.function("outer").new_address
    run(tool("strip"), done.path)
    done.assert_same()


def test_the_debug_file_of_another_build_is_not_used(app, trained):
    debug = split(app)
    toolchain.build(SOURCE, debug, "-g", "-O1")
    done = toolchain.optimize(app, trained[1], update_debug_sections=True)
    assert "app.debug was not found" in done.result.warnings[0]
    assert "inner/1" not in [function.name for function in done.result.functions]
    assert not read_binary(done.path).section(".gnu_debuglink")


def test_the_inputs_debug_file_is_never_replaced(app, trained):
    debug = split(app)
    before, original = debug.read_bytes(), app.rename(app.with_name("app.orig"))
    options = bolt_py.OptimizeOptions(update_debug_sections=True)
    bolt_py.optimize(original, trained[1], app, options)
    assert debug.read_bytes() == before
    assert debug_file.find_debug_file(read_binary(app)).path.name == "app.bolt.debug"


def test_embedded_symbols_follow_the_code(app, trained):
    mini = app.with_name("mini")
    run(tool("objcopy"), "--only-keep-debug", app, mini)
    run(tool("objcopy"), "-S", *(f"--keep-symbol={name}" for name in [*NAMES, "table"]), mini)
    mini.write_bytes(lzma.compress(mini.read_bytes()))
    run(tool("objcopy"), "--strip-all", f"--add-section=.gnu_debugdata={mini}", app)
    done = optimize(app, trained[1], inline=False)
    assert not read_binary(done.path).section(".gnu_debugdata")
    assert [name for name, _ in frames_of_core(done.path)] == NAMES


@inlining
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_debug_frame_covers_moved_code(tmp_path, compiler, inline):
    flags = "-g", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-w"
    program = toolchain.build(SOURCE, tmp_path / "app", *flags, compiler=compiler)
    assert read_binary(program).section(".debug_frame")
    done = toolchain.optimize(program, update_debug_sections=True, inline=inline)
    assert done.function("outer").new_address and not done.result.warnings
    assert frames_of_core(done.path) == FRAMES


@inlining
def test_valgrind_shows_lines(app, trained, inline):
    done = optimize(app, trained[1], update_debug_sections=True, inline=inline)
    report = run(tool("valgrind"), "-q", done.path, "valgrind").stderr
    assert re.findall(r"0x\w+: (\w+)\S* \((\S+)\)", report)[:3] == FRAMES


@inlining
def test_perf_names_samples_and_their_callers(app, trained, inline):
    done = optimize(app, trained[1], inline=inline)
    data, options = app.with_name("perf.data"), ("-q", "-N", "-g", "-e", "cpu-clock:u", "-F", 10000)
    run(tool("perf"), "record", *options, "-o", data, done.path, "none", 20_000_000)
    text = run(tool("perf"), "script", "-F", "ip,sym", "--no-inline", "-i", data).stdout
    stacks = Counter(tuple(re.findall(r"\w+ ([\w\[\]]+)", s)[:3]) for s in text.split("\n\n"))
    assert stacks[tuple(NAMES)] > 0
    assert sum(n for stack, n in stacks.items() if set(stack[:1]) & {*NAMES}) > 0.9 * stacks.total()


def test_a_stripped_library_with_many_exports_names_its_copies(tmp_path):
    filler = "".join(f"char name_{'x' * 500}_{number};\n" for number in range(2500))
    source = f"{filler}\nint hot(int x) {{ return x % 3 ? x * x : 7; }}"
    library = toolchain.build(source, tmp_path / "libhot.so", "-shared", "-fPIC", "-s")
    profile = tmp_path / "profile"
    profile.write_text("0 [unknown] 0 1 hot 0 0 1000\n")
    done = toolchain.optimize(library, profile)
    listed = re.findall(r"^(\w+) . hot$", run(tool("nm"), done.path).stdout, re.M)
    assert [int(address, 16) for address in listed] == [done.function("hot").new_address]


@inlining
@pytest.mark.parametrize("flags", [(), ("-rdynamic",), ("-no-pie",)], ids=str)
def test_a_backtrace_translates_to_the_originals(tmp_path, flags, inline):
    program = toolchain.build(SOURCE, tmp_path / "app", *flags)
    done = optimize(program, None, inline=inline)
    stopped = gdb(program, "break misbehave", "run b", *["up", "info symbol $pc"] * 3).stdout
    expected = [f"{n}+{int(at):#x}" for n, at in re.findall(r"^(\w+) \+ (\d+) in", stopped, re.M)]
    log = run(done.path, "backtrace").stdout
    text = "\ufeff" + log.replace("\n", "\r\n")
    lines = run(tool("bolt"), done.path, "-translate", input=text, stdin=None).stdout.splitlines()
    assert [line.partition("  =>")[0] for line in lines] == log.splitlines()
    assert [line.rstrip(")").split()[-1] for line in lines[1:4]] == expected
    assert "libc.so" in lines[4] and "=>" not in lines[4]


def test_addresses_as_arguments_and_in_other_logs(app, trained):
    done = optimize(app, trained[1])
    old, new = symbols(app)["main"], symbols(done.path)["main"]
    answer = f"{old:#x} main+0x0"
    given = run(tool("bolt"), done.path, "-translate", hex(new), f"{old:x}", "0x7fff00001000")
    assert given.stdout.splitlines() == [answer, answer, "??"] and "loaded at" in given.stderr
    base = 0x55550000 + (new & -4096)
    log = [
        f"    #1 0x5555 in main (/opt/app+{new:#x})",
        f"#2  0x00005555 n/a (app + {new:#x})",
        f"app[7]: segfault at 0 ip {0x55550000 + new:x} sp 7ffc error 4 in app[{base:x}+1000]",
        f"    #3 0x7f55 (/lib/libz.so.1+{new:#x})",
    ]
    found = run(tool("bolt"), done.path, "-translate", input="\n".join(log), stdin=None)
    assert [answer in line for line in found.stdout.splitlines()] == [True, True, True, False]
    for words, code, message in (
        ((app, "-translate", "10"), 1, "no address map"),
        ((done.path, "-translate", "main"), 2, "hexadecimal"),
    ):
        failed = run(tool("bolt"), *words, check=False)
        assert failed.returncode == code and message in failed.stderr


@pytest.mark.parametrize(("has_lines", "place"), [(True, "inner"), (False, "inner.inlined")])
def test_a_breakpoint_stops_in_an_inlined_call(app, trained, has_lines, place):
    done = optimize(app, trained[1], update_debug_sections=has_lines, inline=True)
    commands = f"break {place}", "run", "info symbol $pc", "bt", "finish", "info symbol $pc"
    output = re.sub(r"\[(inlined|cont)\]", r".\1", gdb(done.path, *commands).stdout)
    assert [name.partition(".")[0] for name, _ in frames_in(output)][:3] == NAMES
    assert re.findall(r"^(\S+) .*in section", output, re.M) == ["inner.inlined", "outer.cont"]
    names = re.findall(r" (\w+)$", run(tool("nm"), done.path).stdout, re.M)
    assert [names.count(name) for name in NAMES] == [1, 1, 1]
