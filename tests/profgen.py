"""Recording with call chains, and comparing with llvm-profgen. `scripts/compiler-profiles` too."""

import re

from toolchain import run, tool

FRAME_POINTERS = ["-fno-omit-frame-pointer", "-mno-omit-leaf-frame-pointer"]
CORRELATIONS = {"lines": "-fdebug-info-for-profiling", "probes": "-fpseudo-probe-for-profiling"}
CONTEXT_FLAGS = ["--format=text", "--csspgo-preinliner=0", "--gen-cs-nested-profile=0"]


def perf_script(data, *flags, fields="ip,brstack"):
    return run(
        tool("perf"), "script", "--show-mmap-events", "-F", fields, *flags, "-i", data
    ).stdout


def with_frame_addresses(data):
    """The text of a recording of one process, with frames as addresses whatever perf prints.

    perf 6.1 prints offsets into files, which llvm-profgen takes for addresses outside the binary.
    """
    mappings, lines = {}, []
    for line in perf_script(data, fields="ip,dso,brstack").splitlines():
        if mapping := re.search(r"\[(0x\w+)\(\w+\) @ (\w+) .*\]: \S+ (.*)", line):
            mappings[mapping[3]] = int(mapping[1], 16), int(mapping[2], 16)
        elif frame := re.fullmatch(r"\t *(\w+) \((.*)\)", line):
            number, (start, offset) = int(frame[1], 16), mappings.get(frame[2], (0, 0))
            line = f"\t{number if number >= start else number - offset + start:16x}"
        else:
            line = re.sub(r"\([^)]*\)", "", line)
        lines.append(line + "\n")
    return "".join(lines)


def profgen(app, text, output, *flags):
    script = output.with_suffix(".script")
    script.write_text(text)
    run(tool("llvm-profgen"), "--binary", app, "--perfscript", script, "-o", output, *flags)
    return output


def overlap(first, second):
    """The similarity of two profiles and the overlap of their samples, in percent."""
    report = run(tool("llvm-profdata"), "overlap", "--sample", first, second).stdout
    names = ("profile similarity", "sample overlap")
    return [float(re.search(rf"Whole program {name}: ([\d.]+)%", report)[1]) for name in names]
