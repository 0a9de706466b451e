"""The verifier's entry point: one call for each thing that it establishes."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from bolt_py.arrays import distinct
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError
from bolt_py.verify.cases import check_cases
from bolt_py.verify.copies import check_copies
from bolt_py.verify.counters import check_counted_flow, remove_counters
from bolt_py.verify.evidence import check_evidence
from bolt_py.verify.flow import Flow, check_flow
from bolt_py.verify.frames import check_frames, read_tables
from bolt_py.verify.functions import read_functions
from bolt_py.verify.guards import check_guards
from bolt_py.verify.headers import check_headers, check_with_lief
from bolt_py.verify.image import Evictions, check_image
from bolt_py.verify.inlining import check_inlining, check_resumes
from bolt_py.verify.old_code import check_old_code, check_stale_copies, read_code_patches
from bolt_py.verify.old_instructions import OldInstructions
from bolt_py.verify.patches import (
    check_entries,
    check_listed_targets,
    check_table_entries,
    read_pointer_patches,
)
from bolt_py.verify.return_addresses import check_callees
from bolt_py.verify.subject import Subject
from bolt_py.verify.unwind import check_unwinding
from bolt_py.verify.values import Redirections, check_agreement, check_stale_data
from bolt_py.workers import Workers


@dataclass(frozen=True)
class Verified:
    """How much was checked."""

    instructions: int  # Of the new code, without padding.
    patches: int


def verify(original: Binary, output: Binary, workers: Workers) -> Verified:
    """Raise VerificationError unless `output` is a faithful rewrite of `original`."""
    subject = _pair_up(original, output)
    try:
        return _check(subject, workers)
    except BadInputError as error:  # The output holds a table that cannot even be read.
        raise subject.error(str(error).removeprefix(f"{output.path}: ")) from error


def _check(subject: Subject, workers: Workers) -> Verified:
    check_headers(subject)  # First: it bounds the sizes in the map by the size of the file.
    evictions = check_image(subject)
    check_with_lief(subject)  # Before the large arrays exist, since it copies the file.
    counting = None
    if subject.is_instrumented:
        subject, *counting = remove_counters(subject)
    code, operands = check_copies(subject, workers)
    pointers = read_pointer_patches(subject, evictions)
    flow = Flow(subject, code, dict(zip(pointers.new.tolist(), pointers.old.tolist())))
    old = OldInstructions(flow)
    # These prepare the others: they mark what nothing may jump into, and return addresses.
    check_guards(flow, old)
    cases = check_cases(flow, old)
    check_resumes(flow, old)
    in_code = Redirections.join([operands, read_code_patches(flow)])
    if counting:  # All of the code has been copied, and checks side by side take too much memory.
        outer, inner = replace(workers, count=1), Workers(workers.count)
    else:
        outer, inner = (
            workers,
            Workers(max(1, (workers.count or len(os.sched_getaffinity(0))) // 3)),
        )
    checks: list[Callable[[], object]] = [  # The longest first, so that workers end together.
        partial(_check_patches, flow, evictions, in_code, pointers, inner),
        partial(_check_unwind_data, flow, inner),
    ]
    if subject.map.version > 1:  # Version 1 records no evidence, and has no inlining.
        checks.append(partial(check_inlining, flow, old, cases, inner))
        checks.append(partial(check_evidence, flow, old, in_code, inner))
        checks.append(partial(check_callees, flow, old))
    checks.append(partial(check_flow, flow))
    if counting:
        checks.append(partial(check_counted_flow, flow, *counting))
    sizes = [(subject.code_end - subject.map.code_address) // 2] * len(checks)
    list(outer.map("Checking", lambda batch: [bool(check()) for check in batch], checks, sizes))
    return Verified(int((code.role != maps.PADDING).sum()), len(subject.map.patches))


def _check_unwind_data(flow: Flow, workers: Workers) -> None:
    tables = read_tables(flow.subject)
    check_unwinding(flow, check_frames(flow.subject, tables), tables, workers)


def _check_patches(
    flow: Flow,
    evictions: Evictions,
    in_code: Redirections,
    pointers: Redirections,
    workers: Workers,
) -> None:
    subject = flow.subject
    check_entries(flow)
    check_table_entries(flow, evictions)
    check_listed_targets(flow)
    values = Redirections.join([in_code, pointers])
    flow.require(values.site, values.new, values.old, "the pointer", indirect=True)
    if subject.map.version > 1:  # A label that serves only a dispatch is never compared.
        evidence = subject.map.evidence[subject.map.patches[:, 0] == maps.POINTER]
        values = pointers[evidence == maps.Evidence.VTABLE]
    check_agreement(subject, values)
    redirected = distinct(values.old[values.old != values.new])
    check_stale_copies(flow, redirected)
    check_stale_data(subject, redirected)
    check_old_code(subject, redirected, workers)


def _pair_up(original: Binary, output: Binary) -> Subject:
    marks = (maps.MAP_MAGIC, maps.COUNTERS_MAGIC)
    tables = next(filter(None, (maps.find_marked_segment(output, mark) for mark in marks)), None)
    if tables is None or (address_map := maps.read_address_map(output, tables)) is None:
        raise BadInputError(f"{output.path}: it has no address map, so bolt did not optimize it")
    if address_map.input_digest != hashlib.sha256(original.data).digest():
        raise BadInputError(f"{output.path}: it was made from another input than {original.path}")
    return Subject(original, output, address_map, tables, read_functions(original))
