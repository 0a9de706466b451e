"""`bolt install/ -o fast/`, with a training command or a saved profile."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from applications import LIBRARY, build_library, build_tree, describe_tree
from commands import call, entries
from toolchain import ROOT, build, run, symbols, tool

import bolt_py
from bolt_py.application import speedup, train_package, usage

pytestmark = pytest.mark.usefixtures("workplace")
ARGUMENTS = ["3000000", "1000000"]
HOT = {"lib/libwork.so.1.0", "lib/libplugin.so"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_tree(tmp_path_factory.mktemp("built"))


@pytest.fixture
def tree(built, workplace):
    return Path(shutil.copytree(built, "install", symlinks=True))


def train(*flags, command=("install/bin/app", *ARGUMENTS), status=0):
    before = describe_tree(Path("install"))
    said = call("bolt", "install/", "-o", "fast/", *flags, "--", *command, status=status)
    assert describe_tree(Path("install")) == before
    assert Path("fast").exists() == (status == 0)
    return said


def record(program):
    options = "-q", "-N", "-e", "cpu-clock:u", "-F", "10000", "-o", "p"
    run(tool("perf"), "record", *options, program, 9000000, 9000000)


def changed(old="install", new="fast"):
    (old_shapes, before), (new_shapes, after) = describe_tree(Path(old)), describe_tree(Path(new))
    assert old_shapes == new_shapes
    return {name for name in before if before[name] != after[name]}


def assert_optimized(old="install", new="fast"):
    assert run(f"{new}/bin/app", 77, 88).stdout == run(f"{old}/bin/app", 77, 88).stdout
    before, after = (symbols(f"{root}/lib/libplugin.so") for root in (old, new))
    assert before["plugin_step"] != after["plugin_step"]


def test_the_hot_files_change_and_nothing_else(tree, system):
    os.link(tree / "lib/libplugin.so", tree / "share/same.so")
    os.mkfifo(tree / "share/pipe")
    (tree / os.fsdecode(b"share/\xff")).write_text("data")
    (tree / "share/nowhere").symlink_to("/no/such/file")
    (tree / "lib/libplugin.so").chmod(0o2555)
    (tree / "lib").chmod(0o555)
    said = train("-save-profile=saved", "-stats-json=stats")
    assert changed() == {*HOT, "share/same.so"}
    assert_optimized()
    with zipfile.ZipFile("saved") as saved:
        assert entries(saved.read("lib/libplugin.so.fdata").decode(), "plugin_step") == 1000000
    stats = json.loads(Path("stats").read_text())
    assert {file["name"] for file in stats["files"] if file["result"]} == HOT
    assert stats["files_unused"] == 1 and "bin/app: it takes too little" in said.stdout
    assert ("not measured" in said.stdout) == ("no private" in said.stderr) == (system != "mount")
    assert "fast matches install" in call("bolt", "install", "-check", "fast").stdout


def test_files_that_never_ran_are_not_instrumented(tree, monkeypatch):
    for index in range(200):
        shutil.copy(tree / "lib/libunused.so", tree / f"share/{index}.so")
    phases = set()
    result = bolt_py.optimize_application(
        tree, "fast", command=["{}/bin/app", "9", "9"], progress=lambda name, *_: phases.add(name)
    )
    assert {name.split(":")[0] for name in phases if ":" in name} == {*HOT, "bin/app"}
    assert result.files_unused == 201


def test_a_file_that_cannot_be_rewritten_is_copied(tree):
    run(tool("objcopy"), "--add-section", f".gopclntab={__file__}", tree / "lib/libwork.so.1.0")
    said = train()
    assert changed() == {"lib/libplugin.so"}
    assert "lib/libwork.so.1.0 is copied as it is: a Go binary" in said.stderr


def test_a_pattern_need_match_in_one_file_only(tree):
    assert "matches" not in train("-skip-funcs=work_step", "-save-profile=saved").stderr
    said = call("bolt", tree, "-data=saved", "-o=again", "-skip-funcs=work_step,mispelt")
    assert "mispelt" in said.stderr


def test_a_saved_profile_gives_the_same_tree(tree):
    train("-save-profile=saved")
    call("bolt", "install", "-data=saved", "-o=again")
    with zipfile.ZipFile("saved") as saved:
        saved.extractall("unpacked")
    Path("third").mkdir()
    call("bolt", "install", "-data=unpacked", "-o=third")
    assert not changed("fast", "again") and not changed("fast", "third")


def test_the_first_version_of_a_saved_profile_is_read(tree):
    call(
        "bolt",
        "install",
        "-data",
        ROOT / "tests/golden/tree-profile.zip",
        "-o=fast",
        "-ignore-build-id",
    )
    assert_optimized()


def test_a_profile_carries_over_to_the_next_release(tree):
    train("-save-profile=saved")
    new = Path(shutil.copytree(tree, "new", symlinks=True))
    for name in ("libwork.so.1.0", "libwork.so.1"):
        (new / "lib" / name).unlink()
    source = "long added(long x) { return x * x; }" + LIBRARY.replace("NAME", "work")
    build(source, new / "lib/libwork.so.1.1", "-shared", "-fPIC")
    (new / "lib/libwork.so.1").symlink_to("libwork.so.1.1")
    call("bolt", new, "-data=saved", "-profiled-binary=install", "-o=new.bolt")
    assert changed(new, "new.bolt") == {"lib/libwork.so.1.1", "lib/libplugin.so"}
    assert_optimized(new, "new.bolt")


def test_measure_and_report(tree, monkeypatch):
    monkeypatch.setattr(speedup, "MAX_PAIRS", 6)
    tree.joinpath("bin/app").rename(tree / "bin/<app>")
    said = train("-measure", "-report=page", command=["install/bin/<app>", *ARGUMENTS])
    assert "same exit status and output" in said.stdout
    opening = Path("page").read_text().partition("<details")[0]
    rows = re.findall('<td class="file">(.*?)<', opening)
    assert set(rows[:3]) == {*HOT, "bin/&lt;app&gt;"} and "What to do next" in opening


def test_measure_runs_the_outputs_files(tree, system):
    shutil.copytree(tree, "other", symlinks=True)
    wrong = LIBRARY.replace("NAME", "plugin").replace("* 5", "* 6")
    build(wrong, Path("other/lib/libplugin.so"), "-shared", "-fPIC")
    with pytest.raises(bolt_py.TrainingError, match="prints something else"):
        bolt_py.measure(tree, "other", ["{}/bin/app", "9", "9"])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 3", "exited with status 3"),
        ("true", "never ran a file of install"),
        ('"$0" 9 9 && mkdir once', "status 1 in its second run"),
    ],
)
def test_failed_training_writes_nothing(tree, script, message):
    assert message in train(command=["sh", "-c", script, "{}/bin/app"], status=5).stderr


@pytest.mark.parametrize("stage", ["Finding", "Training", "lib/libplugin.so: Optimizing"])
def test_an_interrupt_at_any_stage_leaves_nothing(tree, stage):
    def interrupt(phase, *_):
        if stage in phase:
            raise KeyboardInterrupt

    (tree / "lib").chmod(0o555)
    with pytest.raises(KeyboardInterrupt):
        command = ["{}/bin/app", "9", "9"]
        bolt_py.optimize_application(tree, "fast", command=command, progress=interrupt)
    assert os.listdir() == ["install"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o install", "which is an input"),
        ("-o install/bin/fast", "which is an input"),
        ("-o fast -report install/bin/app", "which is an input"),
        ("-o fast -stats-json install/bin/app", "lies in the input"),
        ("-o full", "exists already"),
        ("-o missing/fast", "missing"),
    ],
)
def test_outputs_are_refused_before_training(tree, words, message):
    Path("full/kept").mkdir(parents=True)
    said = call("bolt", tree, *words.split(), "--", "touch", "ran", status=1)
    assert message in said.stderr and sorted(os.listdir()) == ["full", "install"]


def test_ways_back_to_the_input_are_named(tree):
    build_library("plugin", tree / "lib/libplugin.so", f"-Wl,-rpath,{tree.absolute()}/lib")
    (tree / "share/app").symlink_to(tree.absolute() / "bin/app")
    said = train(command=["install/bin/app", "9", "9"])
    assert "the link share/app and 1 more: leads to the input" in said.stderr


@pytest.mark.skipif(os.geteuid(), reason="needs another user's file")
def test_a_copy_does_not_get_our_privileges(tree, monkeypatch):
    shutil.chown(tree / "lib/libunused.so", "nobody")
    (tree / "lib/libunused.so").chmod(0o4755)
    monkeypatch.setattr(os, "chown", lambda *_, **__: None)  # As for any user but root.
    assert "lib/libunused.so: only root can copy its set-user-ID bit" in train().stderr
    assert Path("fast/lib/libunused.so").stat().st_mode & 0o7777 == 0o755


def test_both_runs_read_a_redirected_file(tree):
    Path("input").write_text("700\n")
    script = 'read n && "$0" $n $n'
    words = ["install", "-o=fast", "-save-profile=saved", "--", "sh", "-c", script, "{}/bin/app"]
    with open("input") as file:
        run(tool("bolt"), *words, stdin=file)
    with zipfile.ZipFile("saved") as saved:
        assert entries(saved.read("lib/libplugin.so.fdata").decode(), "plugin_step") == 700


def test_a_command_may_chroot_into_the_tree(tree, mount, monkeypatch):
    monkeypatch.setattr(train_package, "NEGLIGIBLE_COUNTS", 0.2)  # Not the C library.
    for library in re.findall(r"\s(/\S+) \(", run(tool("ldd"), tool("true")).stdout):
        Path(f"install{library}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, f"install{library}")
    train(command=[tool("unshare"), "-r", "--root=install", "/bin/app", "30000000", "30000000"])
    assert changed() == HOT


@pytest.mark.parametrize("form", ["perf.data", "text"])
def test_a_recording_is_the_profile_of_each_file_in_it(tree, form):
    record(f"{tree}/bin/app")
    if form == "text":
        script = run(tool("perf"), "script", "--show-mmap-events", "-F", "ip", "-i", "p")
        Path("p").write_text(script.stdout)
    said = call("bolt", tree, "-data=p", "-o=fast")
    assert changed() - {"bin/app"} == HOT and "libunused" not in said.stdout + said.stderr
    assert run("fast/bin/app", 77, 88).stdout == run("install/bin/app", 77, 88).stdout


def test_a_recording_of_a_shipped_tree_carries_over(tree):
    train()
    record("fast/bin/app")
    Path("fast").rename("shipped")
    said = call("bolt", tree, "-data=p", "-profiled-binary=shipped", "-o=fast")
    assert changed() - {"bin/app"} == HOT and "100.0% of the profile exactly" in said.stdout


def test_a_renamed_file_is_not_confused_with_an_unprofiled_one(tree):
    shutil.copy(tree / "lib/libunused.so", tree / "lib/libwork2.so")
    train("-save-profile=saved")
    new = Path(shutil.copytree(tree, "new", symlinks=True))
    (new / "lib/libwork.so.1.0").rename(new / "lib/libwork.so.1.1")
    call("bolt", new, "-data=saved", "-profiled-binary=install", "-o=new.bolt")
    assert changed(new, "new.bolt") == {"lib/libwork.so.1.1", "lib/libplugin.so"}
    assert "a ZIP file; if it is a tree's" in call("merge-fdata", "saved", status=1).stderr


def test_a_damaged_profile_is_named(tree):
    with zipfile.ZipFile("saved", "w") as saved:
        saved.writestr("lib/libplugin.so.fdata", "\njunk\n")
    said = call("bolt", tree, "-data=saved", "-o=fast", status=1)
    assert "saved/lib/libplugin.so.fdata:2: expected" in said.stderr


def test_too_few_samples_give_no_shares(tree, monkeypatch):
    monkeypatch.setattr(usage, "MIN_SAMPLES", 10**6)
    result = bolt_py.optimize_application(tree, "fast", command=["{}/bin/app", "9", "9"])
    assert {file.share for file in result.files} == {None}
