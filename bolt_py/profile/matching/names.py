"""Matching functions by name, without the parts of a name that change from build to build."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.lift.regions import NAMELESS, Regions
from bolt_py.profile.matching.tables import NONE

# The numbers of local symbols and of clones, and what LTO adds to keep names apart.
SERIALS = re.compile(r"/\d+$|\.(?:llvm|lto_priv|__uniq|localalias)\b|\.\d+|\.[0-9A-F]{16}\b")
CLONES = re.compile(r"\.(?:constprop|isra|specialized)\b")
# A legacy symbol's hash; a v0 symbol's hashes of crates, and its offsets of earlier parts.
RUST_LEGACY, RUST_V0 = re.compile(r"17h[0-9a-f]{16}E"), re.compile(r"(Cs|B)[0-9a-zA-Z]{0,12}?_")


def without_serials(name: str) -> str:
    return SERIALS.sub("", name) if "/" in name or "." in name else name


def stem(name: str) -> str:
    """Several functions may share one, such as a Rust generic's instances."""
    name = CLONES.sub("", without_serials(name))
    return RUST_V0.sub(r"\1_", name) if name.startswith("_R") else RUST_LEGACY.sub("E", name)


def match_names(old: Regions, new: Regions) -> Ints:
    """For each old region, the new one that alone has its name, or NONE."""
    partners = np.full(len(old.all), NONE)
    olds, news = (
        {
            index: region.name
            for index, region in enumerate(regions.all)
            if not region.is_stub and not region.name.startswith(NAMELESS)
        }
        for regions in (old, new)
    )

    def pair(index: int, partner: int) -> None:
        partners[index] = partner
        del olds[index], news[partner]

    for index, name in list(olds.items()):  # A global name may be any of a function's aliases.
        if "/" not in name and (partner := new.index_at(new.addresses.get(name, -1))) in news:
            pair(index, partner)
    for simplify in (without_serials, stem):
        old_keys, new_keys = _unique(olds, simplify), _unique(news, simplify)
        for key in old_keys.keys() & new_keys.keys():
            pair(old_keys[key], new_keys[key])
    return partners


def _unique(names: dict[int, str], simplify: Callable[[str], str]) -> dict[str, int]:
    keys = list(map(simplify, names.values()))
    counts = Counter(keys)
    return {key: index for key, index in zip(keys, names) if counts[key] == 1}
