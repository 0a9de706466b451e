"""`-stats-json`: a result's fields, for scripts."""

import json

from bolt_py.cli.arguments import Arguments
from bolt_py.files import open_output
from bolt_py.results import BranchStatistics


def write_stats(arguments: Arguments, result: object, **more: object) -> None:
    if path := arguments.path("stats-json"):
        with open_output(path) as file:
            file.write(json.dumps(_fields(result) | more, default=_fields).encode() + b"\n")


def _fields(result: object) -> dict[str, object]:
    derived = {"taken": result.taken} if isinstance(result, BranchStatistics) else {}
    return vars(result) | derived
