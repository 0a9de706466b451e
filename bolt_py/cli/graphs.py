"""A function's blocks, counts and new order, as text and for Graphviz."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bolt_py.cli.console import printable
from bolt_py.elf.demangle import demangle
from bolt_py.files import open_output
from bolt_py.results import BlockGraph, FunctionResult

MAX_FILE_NAME = 120


def describe_graph(function: FunctionResult, graph: BlockGraph) -> Iterator[str]:
    successors = defaultdict(list)
    for source, target, count in graph.edges:
        successors[source].append(f"B{target} ({count:,})")
    yield f"{demangle(function.name)} at {function.address:#x}, {function.share:.2%} of the profile"
    yield f"  {'block':7}{'address':>10}{'bytes':>7}{'count':>16}  successors"
    for index, (address, size, count) in enumerate(graph.blocks):
        edges = ", ".join(successors[index])
        yield f"  B{index:<6}{address:>#10x}{size:>7}{count:>16,}  {edges}".rstrip()
    for title, order in (("new order", graph.hot_order), ("cold part", graph.cold_order)):
        if order:
            yield f"  {title}: {' '.join(f'B{index}' for index in order)}"
    yield ""


def write_dot(function: FunctionResult, graph: BlockGraph) -> None:
    """Writes into the current directory, whatever the function's name holds."""
    places = {block: f"hot #{place}" for place, block in enumerate(graph.hot_order)}
    places |= {block: f"cold #{place}" for place, block in enumerate(graph.cold_order)}
    title = re.sub(r'["\\]', r"\\\g<0>", printable(demangle(function.name))).replace("&", "&amp;")
    lines = ["digraph {", f'  label="{title}"; labelloc=t; node [shape=box];']
    for index, (address, size, count) in enumerate(graph.blocks):
        label = rf"B{index} at {address:#x}, {size} bytes\ncount {count:,}\n"
        style = ", style=filled, fillcolor=moccasin" if count else ""
        lines.append(f'  B{index} [label="{label}{places.get(index, "not moved")}"{style}];')
    lines += [f'  B{source} -> B{target} [label="{n:,}"];' for source, target, n in graph.edges]
    stem = re.sub(r"[^A-Za-z0-9_]", "_", function.name.partition("/")[0][:MAX_FILE_NAME])
    with open_output(Path(f"{stem}-{function.address:x}.dot")) as file:
        file.write("\n".join([*lines, "}\n"]).encode())
