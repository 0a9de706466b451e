"""The operations on a tree or a wheel, each as the list of its phases."""

import filecmp
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from zipfile import is_zipfile

from bolt_py import pipeline
from bolt_py.application.launch import Command, as_words
from bolt_py.application.package import Package, Replace
from bolt_py.application.saved_profile import load_profiles, save_profiles
from bolt_py.application.scratch import Counters, reachable_directory, scratch_directory
from bolt_py.application.train_package import Candidate, train_package, working_on
from bolt_py.application.tree import Tree
from bolt_py.application.wheel import Wheel
from bolt_py.errors import BadInputError, UnsupportedError, VerificationError
from bolt_py.files import PathLike, open_output
from bolt_py.options import OptimizeOptions, is_package
from bolt_py.results import ApplicationResult, CheckResult, FileResult
from bolt_py.workers import Progress, Workers, release_memory


def optimize_application(
    application: PathLike,
    output: PathLike,
    options: OptimizeOptions | None = None,
    *,
    command: Command | None = None,
    profile: PathLike | None = None,
    save_profile: PathLike | None = None,
    progress: Progress | None = None,
) -> ApplicationResult:
    """Write a copy of a directory or a wheel in which the files that matter are optimized.

    Give either a `command`, which runs twice, or a `profile` that an earlier call saved.
    """
    options, workers = options or OptimizeOptions(), Workers(1, progress)
    if (command is None) == (profile is None) or (profile and save_profile):
        raise BadInputError("give a command, whose profile may be saved, or a profile")
    words = None if command is None else as_words(command)
    with scratch_directory() as scratch, reachable_directory() as reachable:
        package = open_package(Path(application), scratch)
        others = [Path(path) for path in (options.report, save_profile) if path]
        inputs = [Path(path) for path in (profile, options.profiled_binary) if path]
        output = package.check_output(Path(output), others, inputs)
        with package.write_copy(output) as replace_file:
            if words:
                training = train_package(package, words, options, Counters(reachable), workers)
            else:
                earlier = options.profiled_binary
                old = open_package(earlier, scratch) if earlier else None
                training = load_profiles(inputs[0], package, old, scratch)
            candidates = training.candidates
            if save_profile and any(candidate.profile for candidate in candidates):
                save_profiles(candidates, Path(save_profile))
            candidates.sort(key=lambda candidate: -(candidate.share or 0))
            places = [Path(mkdtemp(dir=scratch)) for _ in candidates]
            files = [
                _optimize_file(package, candidate, options, place, replace_file, workers)
                for candidate, place in zip(candidates, places)
            ]
            _require_one(package, candidates, files)
        warnings = [*training.warnings, *_gather_warnings(files, candidates), *package.warnings]
        result = ApplicationResult(
            output=str(output),
            files=tuple(files),
            files_unused=len(package.files) - len(files),
            time=training.time,
            warnings=tuple(dict.fromkeys(warnings)),
        )
        if options.report:
            _write_report(package, result, places, options.report)
    return result


def check(
    binary: PathLike,
    optimized: PathLike,
    *,
    thread_count: int | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Verify an optimized file, or the ELF files of a tree or a wheel, against the input.

    Raises VerificationError if they disagree.
    """
    if not is_package(Path(binary)):
        return pipeline.check(binary, optimized, thread_count=thread_count, progress=progress)
    results = []
    with scratch_directory() as scratch:
        old, new = (open_package(Path(path), scratch) for path in (binary, optimized))
        for name in find_changed_files(old, new):
            told = Workers(1, progress).within(name)
            files = old.files[name], new.files[name]
            results.append(pipeline.check(*files, thread_count=thread_count, progress=told))
            release_memory()
    return CheckResult(
        instructions=sum(result.instructions for result in results),
        patches=sum(result.patches for result in results),
    )


def open_package(path: Path, scratch: Path) -> Package:
    if not is_package(path) and not is_zipfile(path):
        raise BadInputError(f"{path}: neither a directory nor a wheel")
    package = Tree(path) if path.is_dir() else Wheel(path, Path(mkdtemp(dir=scratch)))
    if not package.files:
        raise BadInputError(f"{path}: it holds no ELF program or library")
    return package


def find_changed_files(old: Package, new: Package) -> list[str]:
    if odd := sorted(old.files.keys() ^ new.files.keys()):
        raise VerificationError(f"only one of {old.path} and {new.path} has the file {odd[0]}")
    same = (filecmp.cmp(file, new.files[name], shallow=False) for name, file in old.files.items())
    changed = [name for name, is_same in zip(old.files, same) if not is_same]
    if not changed:
        raise BadInputError(f"{new.path}: its ELF files are all the same as those of {old.path}")
    return changed


def _optimize_file(
    package: Package,
    candidate: Candidate,
    options: OptimizeOptions,
    place: Path,
    replace_file: Replace,
    workers: Workers,
) -> FileResult:
    """Its messages name no temporary file."""
    name, file, result = candidate.name, package.files[candidate.name], None
    output = place / "output" / file.name

    def plain(text: str) -> str:
        shown = {file: name, output: name, candidate.profile: candidate.profile_label}
        for path, replacement in (shown | {candidate.profiled_binary: f"the old {name}"}).items():
            text = text.replace(str(path), replacement) if path else text
        return text.removeprefix(f"{name}: ")

    if candidate.profile:
        output.parent.mkdir()
        report = options.report and place / "page"
        options = replace(options, report=report, profiled_binary=candidate.profiled_binary)
        with working_on(candidate):
            told = workers.within(name)
            result = pipeline.optimize(file, candidate.profile, output, options, progress=told)
            replace_file(name, output)
            warnings = tuple(map(plain, result.warnings))
            result = replace(result, uncounted_time=candidate.uncounted_time, warnings=warnings)
    return FileResult(
        name=name, share=candidate.share, result=result, reason=plain(candidate.reason)
    )


def _require_one(package: Package, candidates: list[Candidate], files: list[FileResult]) -> None:
    if not any(file.result for file in files):
        pairs = sorted(zip(candidates, files), key=lambda pair: not pair[0].error)
        (candidate, file), *_ = pairs
        kind = type(candidate.error) if candidate.error else UnsupportedError
        raise kind(f"{package.path}: no file can be optimized; {file.name}: {file.reason}")


def _gather_warnings(files: list[FileResult], candidates: list[Candidate]) -> list[str]:
    """A pattern is meant for some files only, so it is in doubt only if each file misses one."""
    failed = [file for file, candidate in zip(files, candidates) if candidate.error]
    said = {file.name: file.result.warnings for file in files if file.result}
    satisfied = tuple(
        flag
        for flag in ("-skip-funcs:", "-funcs:")
        if not all(any(text.startswith(flag) for text in texts) for texts in said.values())
    )
    return [f"{file.name} is copied as it is: {file.reason}" for file in failed] + [
        f"{name}: {text}" for name in said for text in said[name] if not text.startswith(satisfied)
    ]


def _write_report(
    package: Package, result: ApplicationResult, places: list[Path], path: Path
) -> None:
    from bolt_py.report.overview import render_application

    pages = {
        file.name: (place / "page").read_text("utf-8")
        for file, place in zip(result.files, places)
        if file.result
    }
    with open_output(path) as report:
        report.write(render_application(package.path.resolve().name, result, pages))
