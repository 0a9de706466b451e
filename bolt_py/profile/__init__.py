"""Profiles: perf.data, fdata, counter files, and counts on control-flow graphs."""
