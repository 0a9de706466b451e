"""What the user should know of a recording: its flaws, or why none of it is of use."""

from collections.abc import Iterator
from pathlib import Path

from bolt_py.errors import BadInputError
from bolt_py.profile.formats.lines import quoted
from bolt_py.profile.model import Recording
from bolt_py.profile.perf.events import BRANCH_CALL_STACK, SAMPLE_IP
from bolt_py.profile.perf.file import PerfFile
from bolt_py.profile.perf.maps import AddressSpaces
from bolt_py.profile.perf.records import RECORD_AUXTRACE_INFO, RECORD_STAT_CONFIG
from bolt_py.profile.perf.tally import Tally

MAX_LISTED_PROGRAMS = 3
HOW_TO_RECORD_CONTEXTS = (
    "a context-sensitive profile needs both in each sample: build with -fno-omit-frame-pointer "
    "-mno-omit-leaf-frame-pointer, and record with `perf record -g -b -e cycles:upp`"
)
X86_MACHINES = ("", "x86_64", "amd64", "i386", "i686")  # A 32-bit perf can record 64-bit code.


def finish_recording(path: Path, tally: Tally, file: PerfFile | None) -> Recording:
    """The counts with their warnings, unless none is in the binary. Text has no `file`."""
    tally.spaces.replay(until=2**64)
    recording = tally.recording()
    inside = recording.branches if recording.has_branches else recording.ips[:, 0] >= 0
    if not inside.any():
        raise BadInputError(f"{path}: {_why_no_samples(tally, file)}")
    if tally.on_chains and (lack := _what_contexts_lack(tally)):
        raise BadInputError(f"{path}: {lack}; {HOW_TO_RECORD_CONTEXTS}")
    notes = [*_build_id_notes(tally.spaces, file), *_sample_notes(tally)]
    if file and file.lost:
        notes.append(
            f"{file.lost} records were lost while recording, beside the {tally.samples} samples "
            "that were kept; give `perf record` a larger buffer with -m, or a lower rate"
        )
    recording.warnings = (file.warnings if file else []) + [f"{path}: {note}" for note in notes]
    return recording


def _why_no_samples(tally: Tally, file: PerfFile | None) -> str:
    spaces, name = tally.spaces, tally.spaces.target.name
    if not tally.samples:
        return _why_empty(file)
    if not tally.decoded:
        return "all samples are of events that the recording does not describe"
    if tally.pid is not None and not tally.pid_seen:
        return f"the recording has no samples of pid {tally.pid}"
    if tally.ignored < tally.decoded:
        return _why_outside(tally)
    if spaces.other_builds and not spaces.ignore_build_id:
        return (
            f"recorded on another build of {name}: {_compare_builds(spaces)}; "
            "pass -ignore-build-id to use it anyway, or give bolt that build with -profiled-binary"
        )
    if spaces.found and tally.pid is not None:
        return f"pid {tally.pid} did not have {name} loaded, but another process did"
    if spaces.found:
        return f"{name} was loaded, but no sample fell in its code: all are of other processes"
    if spaces.misfit:
        return f"the recorded mappings of {name} do not fit its segments; is it another build?"
    return _why_not_loaded(spaces, file)


def _what_contexts_lack(tally: Tally) -> str:
    with_stacks = [event for event in tally.events if event.records_branches]
    if not any(event.records_chains for event in with_stacks or tally.events):
        stacks = "branch stacks and" if tally.entries else "no branch stacks and"
        return f"the recording has {stacks} no call chains"
    if not with_stacks:
        return "the recording has call chains and no branch stacks"
    if not tally.entries:
        return f"the recording has call chains, but all its {tally.stacks} branch stacks are empty"
    if all(event.filters_branches for event in with_stacks):
        return "the recording has call chains, but only some kinds of branch"
    return ""


def _why_empty(file: PerfFile | None) -> str:
    if file and RECORD_AUXTRACE_INFO in file.other_uses:
        return (
            "the recording holds a hardware trace, such as Intel PT's, and no samples; make "
            "samples of it with `perf inject --itrace=i100usle --strip`"
        )
    if file and RECORD_STAT_CONFIG in file.other_uses:
        return "`perf stat` wrote this file, so it has no samples; use `perf record`"
    if file and file.incomplete:
        return "the recording is cut short, and has no samples before the cut"
    if file and file.lost:
        return f"the recording has no samples; {file.lost} records were lost while recording"
    return "the recording has no samples"


def _why_outside(tally: Tally) -> str:
    name = tally.spaces.target.name
    start = f"{name} was loaded, but no sample fell in its code"
    if tally.entries:
        return f"{start}: all branch entries are in its libraries or in generated code"
    if not any(event.sample_type & SAMPLE_IP for event in tally.events):
        return f"{name} was loaded, but the samples were recorded without their addresses"
    if tally.in_kernel == tally.decoded - tally.ignored:
        return f"{start}: all are in the kernel; record an event with :u, such as cycles:u"
    return f"{start}: all are in its libraries, in generated code or in the kernel"


def _why_not_loaded(spaces: AddressSpaces, file: PerfFile | None) -> str:
    name = spaces.target.name
    if file and file.machine not in X86_MACHINES:
        return f"recorded on {quoted(file.machine)}, so this is a profile of another program"
    if not spaces.other_names:
        return (
            f"the recording does not say what each process had loaded, so {name} cannot be found "
            "in it; record without --synth=no, and print text with --show-mmap-events"
        )
    programs = [
        quoted(other.decode(errors="replace"))
        for other in spaces.other_names
        if b".so" not in other and not other.startswith(b"[")
    ]
    listed = ", ".join(programs[:MAX_LISTED_PROGRAMS])
    listed += " and others" * (len(programs) > MAX_LISTED_PROGRAMS)
    lost = f", unless that is among the {file.lost} lost records" if file and file.lost else ""
    return (
        f"no recorded process had {name} loaded, by that name or by its build id{lost}; "
        f"this is a profile of another program{f' ({listed})' if listed else ''}"
    )


def _compare_builds(spaces: AddressSpaces) -> str:
    return f"build id {min(spaces.other_builds).hex()}, not {spaces.target.build_id.hex()}"


def _build_id_notes(spaces: AddressSpaces, file: PerfFile | None) -> Iterator[str]:
    target = spaces.target
    if spaces.other_builds:
        yield (
            f"samples of another build of {target.name} ({_compare_builds(spaces)}) "
            f"are {'used' if spaces.ignore_build_id else 'ignored'}"
        )
    if spaces.unchecked and not (file and file.lost_build_ids) and not spaces.ignore_build_id:
        reason = "the recording has none for it" if target.build_id else "it has none"
        yield f"{target.name} was matched by name; the build id could not be checked, as {reason}"


def _sample_notes(tally: Tally) -> Iterator[str]:
    if unknown := tally.samples - tally.decoded:
        yield f"{unknown} samples of events that the recording does not describe were skipped"
    if not tally.entries:
        if tally.stacks:
            yield (
                f"none of the {tally.stacks} branch stacks has an entry in user space; "
                "the sampled addresses are used instead"
            )
        elif any(event.branch_type & BRANCH_CALL_STACK for event in tally.events):
            yield "--call-graph lbr records open calls, not branches; record with -j any,u"
        return
    if tally.empty_stacks and not tally.on_chains:  # Which counts them with its own.
        yield (
            f"{tally.empty_stacks} of {tally.stacks} samples "
            f"({tally.empty_stacks / tally.stacks:.1%}) have no branch entries and were skipped"
        )
    if plain := tally.decoded - tally.ignored - tally.stacks:
        yield f"{plain} samples of events without branch stacks were skipped"
    if any(event.records_branches and event.filters_branches for event in tally.events):
        yield "only some kinds of branch were recorded, so fall-throughs are unknown; use -j any,u"
