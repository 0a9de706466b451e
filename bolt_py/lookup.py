"""The operation behind `-translate`: from an output's addresses to places in its input."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bolt_py.arrays import ints
from bolt_py.elf.address_map import RUNTIME, TABLE
from bolt_py.elf.binary import read_binary, within
from bolt_py.elf.headers import MAX_ADDRESS
from bolt_py.files import PathLike
from bolt_py.origin.crash_logs import LogReader
from bolt_py.origin.image import restore_original
from bolt_py.origin.new_code import read_new_code
from bolt_py.origin.regions import read_regions
from bolt_py.results import OriginalPlace


def translate(optimized: PathLike, addresses: Iterable[int]) -> list[OriginalPlace | None]:
    """Where the original has what `optimized` has at each link-time address.

    None stands for an address that is not in the program's code.
    """
    return Translator(optimized).places(list(addresses))


class Translator:
    def __init__(self, optimized: PathLike) -> None:
        self._code = read_new_code(read_binary(Path(optimized)))
        self._original = restore_original(self._code)
        self._regions = read_regions(self._original)
        self.log = LogReader(self._code, self._regions)

    def places(self, addresses: Sequence[int]) -> list[OriginalPlace | None]:
        code = self._code
        asked = ints([address if 0 <= address < MAX_ADDRESS else -1 for address in addresses])
        olds, is_new = code.old_addresses(asked), code.holds(asked)
        follows_call = code.follows_call(asked)
        returns = code.old_return_addresses(asked, self._original)
        kinds = code.kinds[code.piece_at(asked)]
        is_code = within(self._original.code_areas, olds)
        is_code &= ~(is_new & ((kinds == RUNTIME) | (kinds == TABLE)))
        places: list[OriginalPlace | None] = []
        columns = olds, is_new, is_code, follows_call, returns
        for old, moved, is_known, is_return, returned in zip(*(x.tolist() for x in columns)):
            place = self._place(old, old, moved) if is_known else None
            if is_return and returned != old:
                after_call = self._place(returned, returned - 1, True)
                place = replace(place, as_return_address=after_call) if place else after_call
            places.append(place)
        return places

    def _place(self, address: int, inside: int, moved: bool) -> OriginalPlace:
        """A call that never returns can end its function, so `inside` says which that is."""
        region = self._regions.at(inside)
        name, start = (region.name.partition("/")[0], region.start) if region else ("", address)
        return OriginalPlace(address=address, function=name, offset=address - start, moved=moved)
