"""Carrying a profile over from the build that it was taken on to a later one."""
