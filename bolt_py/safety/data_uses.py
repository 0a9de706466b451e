"""Which of the loader's and the unwinder's tables the program itself refers to."""

from dataclasses import dataclass

from bolt_py.arrays import Bools, Ints, between, distinct, find, ints
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.lift.program import Program

START_UP_RECORDS = 8  # crt1.o's come before crtbegin.o's label, and crtend.o's label is last.


@dataclass(frozen=True)
class DataUses:
    """Sorted addresses outside the code."""

    certain: Ints  # From RIP-relative operands, relocations and exported symbols.
    numbers: Ints  # Immediates and aligned words of a fixed-address program.
    guesses: Ints  # From bytes that could not be decoded.
    labels: Ints  # Where a linker can have put a label in a table, other than at its start.

    def refers_to(self, section: Section) -> bool:
        """Among megabytes of numbers some hit any table, so a number counts only at a label."""
        if between(self.certain, section.address, section.end):
            return True
        labels = ints([section.address, *between(self.labels, section.address, section.end)])
        return any((find(found, labels) >= 0).any() for found in (self.numbers, self.guesses))


def find_data_uses(program: Program) -> DataUses:
    binary, survey = program.binary, program.survey
    text = max(binary.code_areas, key=lambda area: area.size)
    relocations, exports = read_dynamic_relocations(binary), program.dynamic_symbols

    def outside_code(*parts: Ints) -> Ints:
        return distinct(*(part[_may_be_data(binary, text, part)] for part in parts))

    return DataUses(
        certain=outside_code(
            survey.relative.target,
            relocations.places,
            relocations.own_targets(exports),
            exports.values[exports.has_address],
        ),
        numbers=outside_code(survey.absolute.target, *_words(binary)),
        guesses=survey.guesses,
        labels=outside_code(program.symbols.values[program.symbols.has_address], _labels(program)),
    )


def _may_be_data(binary: Binary, text: Section, addresses: Ints) -> Bools:
    """A first sieve, which spares sorting the millions of references to code."""
    first, last = binary.loads[0], binary.loads[-1]
    is_loaded = (addresses >= first.address) & (addresses < last.address + last.file_size)
    return is_loaded & ((addresses < text.address) | (addresses >= text.end))


def _words(binary: Binary) -> list[Ints]:
    areas = () if binary.is_position_independent else binary.areas
    return [binary.aligned_words(area) for area in areas if area.holds_variables]


def _labels(program: Program) -> Ints:
    """Compilers put no label in `.eh_frame`. Start-up files do, and assembly might at a CIE."""
    frame = program.frame
    fdes = frame.fdes[:START_UP_RECORDS] + frame.fdes[-START_UP_RECORDS:]
    offsets = [edge for fde in fdes for edge in (fde.offset, fde.program[1])]
    return frame.address + ints([*offsets, *frame.cie_offsets, len(frame.data)])
