"""The parts of sample profiles for compilers. `dwarf.sample_profile` puts them together."""
