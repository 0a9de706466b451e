"""Profiles that are well formed, and say less than the truth or nothing true at all."""

import itertools
from dataclasses import dataclass

import iced_x86
from iced_x86 import FlowControl

from bolt_py.elf.binary import read_binary
from bolt_py.lift.program import read_program
from bolt_py.workers import Workers

MAX_IDLE_FUNCTIONS = 60  # Of those that never ran; a static program has thousands.


@dataclass(frozen=True)
class Code:
    name: str
    start: int
    instructions: list


def list_code(path, ran, chance):
    """The functions at the addresses in `ran`, and some of the others."""
    binary = read_binary(path)
    regions = [r for r in read_program(binary, Workers(1)).regions.all if not r.is_stub]
    idle = [region for region in regions if region.start not in ran]
    chosen = [region for region in regions if region.start in ran]
    chosen += chance.sample(idle, min(len(idle), MAX_IDLE_FUNCTIONS))
    listing = []
    for region in chosen:
        offset = binary.offset_of(region.start)
        data = bytes(binary.data[offset : offset + region.end - region.start])
        decoded = iced_x86.Decoder(64, data, ip=region.start)
        if instructions := list(itertools.takewhile(lambda i: not i.is_invalid, decoded)):
            listing.append(Code(region.name, region.start, instructions))
    return listing


def timer_samples(listing, blocks, chance):
    """As a short recording has them: `blocks` ran, but many instructions got no sample."""
    counts = {at: count for start, size, count in blocks for at in range(start, start + size)}
    seen = chance.choice([0.3, 0.6, 0.9])

    def samples(address):
        expected = counts.get(address, 0) ** 0.5
        return round(chance.expovariate(1) * expected) if chance.random() < seen else 0

    return _write_samples(listing, samples)


def random_samples(listing, chance):
    return _write_samples(listing, lambda address: _count(chance) * chance.randrange(2))


def random_branches(listing, chance):
    """Every edge gets a count of its own, so flow is not conserved.

    Indirect jumps go to any instruction of their function, and indirect calls to any function.
    """
    places = {i.ip: f"1 {c.name} {i.ip - c.start:x}" for c in listing for i in c.instructions}
    entries = [code.start for code in listing]
    lines = []
    for code in listing:
        lines.append(f"0 [unknown] 0 {places[code.start]} 0 {1 + _count(chance)}\n")
        own = [instruction.ip for instruction in code.instructions]
        for instruction in code.instructions:
            for target in _targets(instruction, own, entries, chance):
                if target in places and (count := _count(chance)):
                    lines.append(f"{places[instruction.ip]} {places[target]} 0 {count}\n")
    return "".join(lines)


def _targets(instruction, own, entries, chance):
    match instruction.flow_control:
        case FlowControl.CONDITIONAL_BRANCH:
            return [instruction.near_branch_target, instruction.next_ip]
        case FlowControl.UNCONDITIONAL_BRANCH | FlowControl.CALL:
            return [instruction.near_branch_target]
        case FlowControl.INDIRECT_BRANCH:
            return chance.choices(own, k=chance.randrange(6))
        case FlowControl.INDIRECT_CALL:
            return chance.choices(entries, k=chance.randrange(3))
    return []


def _count(chance):
    return 0 if chance.random() < 0.25 else int(10 ** chance.uniform(0, 6))


def _write_samples(listing, samples):
    lines = [
        f"1 {code.name} {instruction.ip - code.start:x} {count}\n"
        for code in listing
        for instruction in code.instructions
        if (count := samples(instruction.ip))
    ]
    return "no_lbr cpu-clock:u:\n" + "".join(lines)
