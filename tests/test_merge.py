"""Profiles from many hosts: builds, weights, unfinished files, and what LLVM makes of the sum."""

import io
import tracemalloc
from types import SimpleNamespace

import pytest
from toolchain import LLVM, PROGRAMS, build, run, tool, train

import bolt_py
from bolt_py.errors import BadInputError, OutputError

ONE, OTHER = (f"0 [build:{digit * 32}] 0 0 [unknown] 0 0 0\n" for digit in "1a")
EDGE = "1 f 0 1 g 0 {} {}\n".format


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    path = tmp_path_factory.mktemp("merge") / "app"
    return SimpleNamespace(path=path, counters=train(build(PROGRAMS / "counted.c", path)))


@pytest.fixture
def write(tmp_path):
    def write(*contents):
        paths = [tmp_path / f"{len(list(tmp_path.iterdir())) + n}.p" for n in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return paths

    return write


def merged(paths, **options):
    output = io.BytesIO()
    result = bolt_py.merge(paths, output, **options)
    return output.getvalue().decode(), result.warnings


def test_the_sum_of_all_counts_has_a_limit(write):
    paths = write(EDGE(0, 2**62), f"1 g 0 1 h 0 0 {2**62}\n")
    with pytest.raises(BadInputError, match="more than the limit"):
        merged(paths)


def test_builds_are_never_mixed_silently(write):
    one, other, unnamed = write(ONE + EDGE(0, 1), OTHER + EDGE(0, 2), EDGE(0, 4))
    assert merged([one, one]) == (ONE + EDGE(0, 2), ())
    with pytest.raises(BadInputError, match=f"{other} and {one} are profiles of different"):
        merged([one, other])
    text, (warning,) = merged([one, other], ignore_build_id=True)
    assert text == ONE + OTHER + EDGE(0, 3) and "different" in warning
    with pytest.raises(BadInputError, match="holds profiles of different"):
        merged(write(text))
    text, (warning,) = merged([one, unnamed])
    assert text == ONE + EDGE(0, 5) and f"{unnamed}, do not name their build" in warning


def test_fdata_keeps_the_build_of_its_counter_file(app, write):
    own, other = write(merged([app.counters])[0], OTHER + EDGE(0, 1))
    assert merged([own, app.counters]) == merged([own], weights=[2])
    for path in (own, app.counters):
        with pytest.raises(BadInputError, match="different"):
            merged([path, other])


def test_weights_multiply_before_rounding(write):
    small, large, sampled = write(ONE + EDGE(0, 1), ONE + EDGE(10, 100), "no_lbr\n1 f 0 9\n")
    assert merged([small, large], weights=[3, 0.29])[0] == ONE + EDGE(2, 32)
    assert merged([small] * 4, weights=[0.1, 0.2, 0.3, 0.4])[0] == ONE + EDGE(0, 1)
    assert merged([small, large], weights=[1, 0])[0] == ONE + EDGE(0, 1)
    assert merged([sampled], weights=[0.5])[0] == "no_lbr\n1 f 0 4\n"
    for paths, weights, message in [
        ([small], [0.9], "no counts"),
        ([small], [-1], "a weight is"),
        ([small], [float("nan")], "a weight is"),
        ([small], [1, 2], "as many weights"),
        ([large], [1e30], "limit"),
        ([large, sampled], [1, 2], f"{sampled}: cannot mix"),
    ]:
        with pytest.raises(BadInputError, match=message):
            merged(paths, weights=weights)


def test_unfinished_files_are_skipped(app, write):
    counters, (fdata, _) = app.counters.read_bytes(), merged([app.counters])
    cut = [counters[:size] for size in (0, 3, 50, 200, 5000)]
    bad = write(*cut, fdata[: fdata.rindex(" 1 ")], "\n", bytes(4096))
    text, warnings = merged([*bad, app.counters])
    assert text == fdata
    assert [warning.split(":")[0] for warning in warnings] == [f"skipped {path}" for path in bad]
    assert merged([*bad, *bad, app.counters])[1][-1] == "6 more files are empty or unfinished"
    assert "ends inside a bank" in merged(write(counters[:-1]))[1][0]
    with pytest.raises(BadInputError, match="is empty"):
        merged(bad)
    with pytest.raises(BadInputError, match=":1: expected"):
        merged([app.counters, *write("damaged\n" + fdata)])


def test_a_failed_merge_resets_nothing(app, write):
    copy, fdata = write(app.counters.read_bytes(), EDGE(0, 1))
    with pytest.raises(OutputError):
        bolt_py.merge([copy], "/dev/full", reset=True)
    assert copy.read_bytes() == app.counters.read_bytes()
    with pytest.raises(BadInputError, match="only a counter file"):
        bolt_py.merge([fdata], None, reset=True)


def test_memory_does_not_grow_with_the_inputs(write):
    (path,) = write(ONE + "".join(f"1 f {n:x} 1 g 0 0 1\n" for n in range(500)))
    peaks = []
    for count in (4, 40):
        tracemalloc.start()
        merged([path] * count, weights=[1 + n / 100 for n in range(count)])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("is_sampled", [False, True])
def test_llvm_reads_and_keeps_the_build(app, write, tmp_path, is_sampled):
    samples = f"no_lbr\n0 [build:{'1' * 32}] 0 0\n1 step 0 9\n"
    (named,) = write(merged(write(samples) if is_sampled else [app.counters])[0])
    (stamp,) = [line for line in named.read_text().splitlines(True) if "[build:" in line]
    (plain,) = write(named.read_text().replace(stamp, ""))
    command = [tool("llvm-bolt"), app.path, "-o", tmp_path / "out", "-dyno-stats", "-data"]
    said = [run(*command, path).stdout for path in (named, plain)]
    assert said[0] == said[1] and "have non-empty execution profile" in said[0]
    theirs = run(LLVM / "merge-fdata", named, named).stdout
    assert merged(write(theirs)) == merged([named, named])


def test_hidden_files_and_folders_are_passed_over(tmp_path):
    for name in ("a/one", "a/.partial", ".git/HEAD"):
        (tmp_path / ".top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / ".top" / name).write_text(ONE + EDGE(0, 1))
    assert merged([tmp_path / ".top"]) == (ONE + EDGE(0, 1), ())


def test_fdata_of_another_build_is_named_even_if_it_fits(app, write, tmp_path):
    own, *records = merged([app.counters])[0].splitlines(keepends=True)
    assert "[build:" in own
    for line, is_noted in ((own, False), (OTHER, True)):
        (profile,) = write("".join([line, *records]))
        warnings = bolt_py.optimize(app.path, profile, tmp_path / "out").warnings
        assert any("-profiled-binary" in warning for warning in warnings) == is_noted
