"""Readable names for C++ symbols, by LIEF."""

from bolt_py.elf.late_import import load_lief

MAX_LENGTH = 1024  # Demangling can take time and memory that are exponential in the length.


def demangle(name: str) -> str:
    """Takes a name as in fdata. One that is not mangled is returned as it is."""
    plain, separator, suffix = name.partition("@") if "@" in name else name.partition("/")
    if not plain.startswith("_Z") or not plain.isascii() or len(plain) > MAX_LENGTH:
        return name
    load_lief()
    import lief

    symbol = lief.ELF.Symbol()
    symbol.name = plain
    return (symbol.demangled_name or plain) + (separator + suffix) * (separator == "@")
