"""A private view of the file system, in which some files or directories cover others.

Only the process that enters it and its descendants see the change, and it ends with them, so
nothing is left to undo however they end.
"""

import ctypes
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000

Covers = Sequence[tuple[Path, Path]]
"""Pairs of what is covered and what covers it."""

_libc = ctypes.CDLL(None, use_errno=True)


def cover(covers: Covers) -> None:
    """To be called between fork and exec."""
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(CLONE_NEWNS | (CLONE_NEWUSER if user else 0)))
    if user:  # Mounting takes a user namespace. The process keeps its ids there.
        Path("/proc/self/setgroups").write_bytes(b"deny")
        Path("/proc/self/uid_map").write_bytes(b"%d %d 1" % (user, user))
        Path("/proc/self/gid_map").write_bytes(b"%d %d 1" % (group, group))
    _mount(b"none", b"/", MS_REC | MS_SLAVE)  # First, or the next mount would reach everyone.
    for covered, source in covers:
        _mount(bytes(source), bytes(covered), MS_BIND)


def can_cover(covers: Covers) -> bool:
    """Containers and hardened kernels often refuse."""
    try:
        # No program may start, since it could use the covered file. Executing "/" always fails.
        with suppress(OSError):
            subprocess.run("/", preexec_fn=partial(cover, covers))
    except subprocess.SubprocessError:
        return False
    return True


def _mount(source: bytes, target: bytes, flags: int) -> None:
    _check(_libc.mount(source, target, None, ctypes.c_ulong(flags), None))


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
