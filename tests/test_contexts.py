"""Context-sensitive profiles and pseudo-probes: against llvm-profgen, and through clang."""

import hashlib
import random
import re
from types import SimpleNamespace

import perf_builder as pb
import pytest
from commands import call
from profgen import (
    CONTEXT_FLAGS,
    CORRELATIONS,
    FRAME_POINTERS,
    overlap,
    perf_script,
    profgen,
    with_frame_addresses,
)
from toolchain import PROGRAMS, ROOT, build, optimize, run, symbols, tool, train

from bolt_py.profile.contexts import unwinder
from bolt_py.profile.contexts.tree import ROOT as NO_CONTEXT
from bolt_py.profile.contexts.tree import ContextTree

SOURCE = PROGRAMS / "contexts.c"
FOR_CLANG = "--profile-format=llvm-sample"
CONTEXTS = [FOR_CLANG, "-context-sensitive"]


def convert(app, recording, *flags, name="profile"):
    call("perf2bolt", app, "-p", recording, "-o", app.with_name(name), *flags)
    return app.with_name(name)


def headings(text, limit=None):
    """The hottest contexts."""
    return set(re.findall(r"^\[(.*)\]", text, re.M)[:limit])


def record(softlbr, app):
    data = app.with_name(app.name + ".data")
    run(softlbr, "-g", "-o", data, "-n", 250, "-i", 100, "--", app, 400_000)
    return data


@pytest.fixture(scope="module")
def softlbr(tmp_path_factory):
    return build(ROOT / "samples" / "softlbr.c", tmp_path_factory.mktemp("softlbr") / "softlbr")


@pytest.fixture(scope="module", params=CORRELATIONS)
def case(request, tmp_path_factory, softlbr):
    flags = ["-g", *FRAME_POINTERS, CORRELATIONS[request.param]]
    app = build(SOURCE, tmp_path_factory.mktemp("contexts") / "app", *flags, compiler="clang")
    data = record(softlbr, app)
    profile = convert(app, data, *CONTEXTS, name="contexts")
    return SimpleNamespace(kind=request.param, flags=flags, app=app, data=data, profile=profile)


def test_agrees_with_llvm_profgen(case, tmp_path):
    theirs = profgen(case.app, with_frame_addresses(case.data), tmp_path / "a", *CONTEXT_FLAGS)
    assert min(overlap(theirs, case.profile)) >= 95
    flat = profgen(case.app, perf_script(case.data, "-G"), tmp_path / "b", "--format=text")
    assert min(overlap(flat, convert(case.app, case.data, FOR_CLANG))) >= 95


def test_the_contexts(case):
    text = case.profile.read_text()
    contexts = {re.sub(r":[\d.]+", "", each) for each in headings(text)}
    lost = "calls_by_tail @ " * (case.kind == "probes")
    assert f"main @ {lost}last_in_chain @ takes_long_way @ shared" in contexts
    assert any(re.fullmatch(r"\S*compare\S* @ shared", each) for each in contexts)
    assert 2 <= max(each.count("branches_out") for each in contexts) <= 4
    assert ("!CFGChecksum: " in text) == (case.kind == "probes")


@pytest.mark.parametrize("flags", [CONTEXTS, [FOR_CLANG]], ids=["contexts", "flat"])
def test_clang_applies_it(case, tmp_path, flags):
    use = [f"-fprofile-sample-use={convert(case.app, case.data, *flags)}"]
    use += ["-Rpass-analysis=sample-profile", "-mllvm", "-report-profile-staleness"]
    said = run(tool("clang"), "-O2", *case.flags, *use, "-c", SOURCE, "-o", tmp_path / "o").stderr
    assert len(re.findall(r"Applied [1-9]\d* samples from profile", said)) > 10
    assert case.kind == "lines" or re.search(r"\(0/\d+\) of functions' profile are invalid", said)


def test_text_gives_the_same(case, tmp_path):
    for text in (perf_script(case.data), with_frame_addresses(case.data)):
        (tmp_path / "text").write_text(text)
        for flags in (CONTEXTS, []):
            expected = convert(case.app, case.data, *flags).read_text()
            assert convert(case.app, tmp_path / "text", *flags).read_text() == expected


def test_batches_make_no_difference(case, monkeypatch):
    monkeypatch.setattr("bolt_py.profile.perf.records.CHUNK_SIZE", 20_000)
    monkeypatch.setattr(unwinder, "BATCH_SIZE", 1000)
    assert convert(case.app, case.data, *CONTEXTS).read_text() == case.profile.read_text()


def test_an_optimized_file_gives_the_profiles_of_its_original(case, softlbr):
    optimized = optimize(case.app, train(case.app))
    assert len(optimized.address_map().inlined)
    data = record(softlbr, optimized.path)
    for flags in (CONTEXTS, [FOR_CLANG]):
        expected = convert(case.app, case.data, *flags, name="expected")
        found = convert(optimized.path, data, *flags, name="found")
        assert overlap(expected, found)[0] >= 85  # The samples differ.
        assert convert(case.app, data, *flags).read_text() == found.read_text()
    text = convert(optimized.path, data, *CONTEXTS).read_text()
    assert headings(text, 5) <= headings(case.profile.read_text())
    assert re.search(r"^\[main:.* last_in_chain:\S+ @ takes_long_way:\S+ @ shared\]", text, re.M)


def test_recursion_is_compressed():
    def context_of(sites):
        context = NO_CONTEXT
        for site in sites:
            context = tree.enter(context, site)
        return [tree.sites[node] for node in reversed(tree.path(context))]

    tree, rng = ContextTree(), random.Random(1)
    assert context_of([1, 2, 2, 2, 3]) == [1, 2, 3]
    assert context_of([1, 2, 3, 4, 2, 3, 4, 2, 5]) == [1, 2, 3, 4, 2, 5]
    assert context_of([1, 2, 0, 3]) == [3]
    before = len(tree.sites)
    for _ in range(200):
        context_of([9, *rng.choices([7, 8], k=100)])
    assert len(tree.sites) - before == 7


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """`main` calls `leaf` from two places. Recordings of it are made up."""
    source = """#define LABEL(name) __asm__ volatile("cld; cld; " #name ": cld; cld; cld")
__attribute__((noinline)) void leaf(void) { LABEL(inside); }
int main(void) {
    leaf(); __asm__ volatile("first:");
    leaf(); __asm__ volatile("second:");
    LABEL(later);
}
"""
    app = build(source, tmp_path_factory.mktemp("small") / "app", "-g", "-no-pie")
    at = SimpleNamespace(**symbols(app))
    back = at.inside + 3
    stack = [(at.second - 5, at.leaf), (back, at.first), (at.first - 5, at.leaf)]
    return SimpleNamespace(app=app, at=at, stack=stack)


def made_up(small, event, samples, status=0):
    data, output = small.app.with_name("data"), small.app.with_name("out")
    output.unlink(missing_ok=True)
    mapping = event.mmap2(str(small.app), 0x401000, 0x1000, 0x1000)
    data.write_bytes(pb.file_format([event], [mapping, *samples]))
    flags = ["-o", output, "-ignore-build-id", *CONTEXTS]
    said = call("perf2bolt", small.app, "-p", data, *flags, status=status)
    return said.stderr, output.read_text() if output.exists() else None


BOTH = pb.Event(pb.PLAIN | pb.CALLCHAIN | pb.BRANCH_STACK)


def test_flawed_samples_are_skipped_and_counted_in_one_line(small):
    at, stack = small.at, small.stack
    good = BOTH.sample(stack, chain=[2**64 - 128, 2**64 - 4096, 2**64 - 512, at.inside, at.second])
    flawed = [
        *[BOTH.sample([], chain=[at.inside, at.second])] * 4,
        *[BOTH.sample(stack, chain=[])] * 3,
        *[BOTH.sample(stack, chain=[at.later])] * 2,
        BOTH.sample(stack, chain=[at.leaf]),
    ]
    said, profile = made_up(small, BOTH, [good, *flawed, *[good] * 4])
    assert said == (
        "perf2bolt: warning: 10 of 15 samples were skipped: 4 have an empty branch stack, 3 have "
        "no call chain, 2 have a call chain that does not agree with the branch stack, 1 fell in "
        "a prologue or an epilogue\n"
    )
    assert profile == made_up(small, BOTH, [good] * 5)[1]
    assert "[main:1 @ leaf]:30:5\n 0: 5\n" in profile
    assert "\n 1: 5 leaf:5\n 2: 5 leaf:5\n" in profile


@pytest.mark.parametrize(
    ("event", "depth", "message"),
    [
        (pb.Event(), 3, "has branch stacks and no call chains"),
        (pb.Event(pb.PLAIN), 0, "has no branch stacks and no call chains"),
        (pb.Event(pb.PLAIN | pb.CALLCHAIN), 0, "has call chains and no branch stacks"),
        (BOTH, 0, "has call chains, but all its 2 branch stacks are empty"),
        (BOTH, 3, "2 of 2 samples were skipped: 2 have a call chain that does not agree"),
    ],
)
def test_nothing_is_left(small, event, depth, message):
    sample = event.sample(small.stack[:depth], ip=small.at.later, chain=[small.at.later])
    said, profile = made_up(small, event, [sample] * 2, status=1)
    assert message in said and "perf record -g -b" in said and profile is None


def test_flags_that_do_not_go_together(small, tmp_path):
    words = [small.app, "-p", train(small.app), "-o", tmp_path / "out"]
    assert "needs --profile-format" in call("perf2bolt", *words, CONTEXTS[1], status=1).stderr
    assert "no call chains" in call("perf2bolt", *words, *CONTEXTS, status=1).stderr


def test_probes_of_static_functions_of_one_name(tmp_path):
    for name, work in (("a", "x * 3"), ("b", "x % 2 ? rand() : 2")):
        (tmp_path / f"{name}.c").write_text(
            "int rand(void);\n"
            f"__attribute__((noinline)) static int twin(int x) {{ return {work}; }}\n"
            f"int {name}(int x) {{ return twin(x) + 1; }}\n"
        )
    main = "int a(int), b(int); int main() { for (int i = 0; i < 100; i++) i < 90 ? a(i) : b(i); }"
    flags = ["-g", CORRELATIONS["probes"], "-fno-unique-internal-linkage-names"]
    app = build(main, tmp_path / "app", *flags, *sorted(tmp_path.glob("?.c")), compiler="clang")
    text = convert(app, train(app), FOR_CLANG).read_text()
    assert re.search(r"^twin:\d+:100\n", text, re.M) and " twin:90\n" in text
    run("strip", "--keep-section=.pseudo_probe*", app, "-o", tmp_path / "bare")
    said = call(
        "perf2bolt",
        tmp_path / "bare",
        "-p",
        train(tmp_path / "bare"),
        FOR_CLANG,
        "-o",
        tmp_path / "o",
        status=1,
    )
    assert "before stripping" in said.stderr


def test_probes_that_lost_their_inlined_call(tmp_path):
    """Clang gives such code a call numbered 0, or a tree of its own at its host's symbol."""
    names = ("main", "lost", "stray")
    ids = [f".quad 0x{hashlib.md5(name.encode()).digest()[7::-1].hex()}" for name in names]
    (main, lost, stray), first_probe = ids, ".byte 1, 0x80, 0"
    lines = [
        ".section .pseudo_probe_desc",
        *(
            f"{identity}, {checksum}; .byte {len(name)}, {', '.join(map(str, name.encode()))}"
            for name, identity, checksum in zip(names, ids, (7, 8, 9))
        ),
        ".section .pseudo_probe",
        f"{stray}; .byte 2, 0; .byte 0, 0x20; {main}; {first_probe}",
        f"{main}; .byte 1, 1; {first_probe}; .byte 0; {lost}; .byte 1, 0; {first_probe}",
        ".text",
    ]
    source = f'asm("{"; ".join(lines)}"); volatile int v; int main(void) {{ v = 1; return 0; }}'
    app = build(source, tmp_path / "app")
    assert convert(app, train(app), FOR_CLANG).read_text() == "".join(
        f"{name}:1:1\n 1: 1\n !CFGChecksum: {checksum}\n"
        for name, checksum in (("lost", 8), ("main", 7), ("stray", 9))
    )
