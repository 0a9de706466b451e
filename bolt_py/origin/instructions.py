"""Single instructions at scattered addresses, decoded in bulk."""

from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE
from bolt_py.arrays import Ints, distinct, ints
from bolt_py.elf.binary import Binary


class Decoded(NamedTuple):
    """Parallel arrays. What cannot be decoded is one plain byte."""

    kind: Ints
    end: Ints
    target: Ints
    condition: Ints


def decode_at(binary: Binary, addresses: Ints) -> Decoded:
    places = distinct(addresses)
    codes = [
        binary.data[offset : offset + MAX_INSTRUCTION_SIZE] if offset >= 0 else b""
        for offset in binary.offsets_of(places).tolist()
    ]
    columns = [np.full_like(places, x86.PLAIN), places + 1, *np.full((2, len(places)), -1)]
    if any(codes):
        code, firsts, sizes = x86.decode(list(zip(places.tolist(), codes)))
        known = ints(sizes) > 0
        first = code[ints(firsts[:-1])[known]]
        values = first.kind, first.address + first.size, first.target, first.opcode
        for column, found in zip(columns, values):
            column[known] = found
    index = np.searchsorted(places, addresses)
    return Decoded(*(column[index] for column in columns))
