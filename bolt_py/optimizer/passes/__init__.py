"""The passes, a file each. `pass_list` has their order."""
