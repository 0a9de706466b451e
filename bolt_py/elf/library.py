"""What is known of the C and C++ libraries' functions by their names."""

import re

_NEVER_RETURNS = re.compile(
    r"abort|(quick_|pthread_|_)?exit|_Exit|v?errx?|__assert_fail|__(stack_)?chk_fail"
    r"|(_|sig)?longjmp|__longjmp_chk|_Unwind_Resume|__cxa_((re)?throw.*|bad_.*)"
    r"|_ZSt9terminatev|_ZSt\d+__throw_.*"
)
_ALLOCATES = re.compile(
    r"(__libc_)?([cmv]|re|pv)alloc|(__libc_)?(free|memalign)|reallocarray|posix_memalign"
    r"|aligned_alloc|malloc_usable_size|_Z(n[wa]m|d[la]Pv).*"
)


def never_returns(name: str) -> bool:
    return bool(_NEVER_RETURNS.fullmatch(name))


def is_allocator(name: str) -> bool:
    """Memory checkers replace these at their entry, and must see every call."""
    return bool(_ALLOCATES.fullmatch(name))
