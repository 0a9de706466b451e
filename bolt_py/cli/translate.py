"""`bolt OUTPUT -translate`: addresses as arguments, or addresses and crash logs on stdin."""

import re
import sys
from itertools import islice

from bolt_py.cli.arguments import Arguments, UsageError
from bolt_py.cli.command import begin_job
from bolt_py.cli.console import Console
from bolt_py.cli.flags import Job
from bolt_py.results import OriginalPlace

ADDRESS = re.compile(r"(0[xX])?[0-9a-fA-F]{1,16}")


def run_translation(arguments: Arguments, console: Console) -> None:
    if not arguments.files:
        raise UsageError("-translate needs the optimized file: bolt app.bolt -translate ADDRESS...")
    binary, *words = map(str, arguments.files)
    for word in words:
        if not ADDRESS.fullmatch(word):
            raise UsageError(f"-translate takes hexadecimal addresses, not '{word}'")
    begin_job(Job.TRANSLATE, arguments, console)
    from bolt_py.lookup import Translator

    translator = Translator(binary)
    lines = [" ".join(words)] if words else _read_lines()
    bare = [_bare_addresses(line) for line in lines]
    found = [own or translator.log.addresses_in(line) for line, own in zip(lines, bare)]
    places = iter(translator.places([address for each in found for address in each]))
    unknown = known = 0
    for line, is_bare, addresses in zip(lines, bare, found):
        own = list(islice(places, len(addresses)))
        described = [_describe(place) for place in own if place or is_bare]
        known += sum(map(bool, own))
        unknown += own.count(None) if is_bare else 0
        if is_bare:
            console.show(described)
        else:
            console.show([f"{line}  => {', '.join(described)}" if described else line])
    if unknown or (any(lines) and not known):
        which = "?? is an address outside" if unknown else "no address of the log is in"
        console.warn([f"{which} the code of {binary}; subtract the address it was loaded at"])


def _read_lines() -> list[str]:
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if sys.stdin else ""
    return text.expandtabs().splitlines()


def _bare_addresses(line: str) -> list[int]:
    """Those of a line that holds nothing else."""
    words = line.split()
    return [int(word, 16) for word in words] if all(map(ADDRESS.fullmatch, words)) else []


def _describe(place: OriginalPlace | None) -> str:
    if place is None:
        return "??"
    name = f"{place.function}+{place.offset:#x}" if place.function else "??"
    if place.as_return_address:
        name += f" (as a return address: {_describe(place.as_return_address)})"
    return f"{place.address:#x} {name}"
