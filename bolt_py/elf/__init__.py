"""Reading and writing ELF files, unwind records included."""
