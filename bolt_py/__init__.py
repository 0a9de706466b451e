"""A post-link layout optimizer for x86-64 Linux ELF files."""
