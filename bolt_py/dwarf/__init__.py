"""DWARF: debug information for moved code, and source-level profiles for the compiler."""
