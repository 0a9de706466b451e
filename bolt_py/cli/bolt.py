"""The `bolt` command."""

import argparse
import sys
from pathlib import Path

from bolt_py import pipeline
from bolt_py.errors import BoltError
from bolt_py.options import InstrumentOptions, OptimizeOptions


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("binary")
    for name in (
        "-o",
        "-data",
        "-check",
        "-instrumentation-file",
        "-reorder-blocks",
        "-reorder-functions",
        "-skip-funcs",
    ):
        parser.add_argument(name)
    parser.add_argument("-thread-count", type=int)
    for name in (
        "-instrument",
        "-instrumentation-file-append-pid",
        "-update-debug-sections",
        "-split-functions",
        "-split-all-cold",
        "-split-eh",
    ):
        parser.add_argument(name, action="store_true")
    a = parser.parse_args()
    try:
        if a.check:
            print(pipeline.check(a.binary, a.check))
        elif a.instrument:
            options = InstrumentOptions(
                counter_file=Path(a.instrumentation_file),
                append_pid=a.instrumentation_file_append_pid,
                thread_count=a.thread_count,
            )
            r = pipeline.instrument(a.binary, a.o, options)
            print(r.functions, r.counters, len(r.left_alone), r.warnings)
        else:
            o = pipeline.optimize(
                a.binary,
                a.data,
                a.o,
                OptimizeOptions(
                    update_debug_sections=a.update_debug_sections, thread_count=a.thread_count
                ),
            )
            print(
                o.functions_moved,
                o.bytes_moved,
                o.coverage,
                o.before.taken,
                o.after.taken,
                o.output_size / o.input_size,
                o.warnings,
            )
            print([(f.name, round(f.share, 4), f.reason) for f in o.functions if f.reason][:5])
    except BoltError as error:
        print(f"bolt: error: {error}", file=sys.stderr)
        return 1
    return 0
