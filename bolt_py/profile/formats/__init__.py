"""The profile files that users store: fdata, counter files and pre-aggregated text."""
