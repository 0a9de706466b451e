"""A small application: a driver, a library that it links, and a plug-in that it loads."""

import os
import stat

from toolchain import build

LIBRARY = """
__attribute__((noipa)) long NAME_step(long x) { return x % 3 ? x * 5 : x / 7; }
long NAME(long n) { long sum = 0; while (n--) sum += NAME_step(n); return sum; }
"""
DRIVER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
long work(long);
int main(int argc, char **argv) {
    long (*plugin)(long) = dlsym(dlopen("libplugin.so", RTLD_NOW), "plugin");
    printf("%ld %ld\n", work(atol(argv[1])), plugin(atol(argv[2])));
}
"""


def build_library(name, output, *flags):
    return build(LIBRARY.replace("NAME", name), output, "-shared", "-fPIC", *flags)


def build_tree(root):
    for directory in ("bin", "lib", "share/empty"):
        (root / directory).mkdir(parents=True)
    build_library("work", root / "lib/libwork.so.1.0", "-Wl,-soname,libwork.so.1")
    (root / "lib/libwork.so.1").symlink_to("libwork.so.1.0")
    build_library("plugin", root / "lib/libplugin.so")
    build_library("unused", root / "lib/libunused.so")
    build(DRIVER, root / "bin/app", root / "lib/libwork.so.1", "-Wl,-rpath,$ORIGIN/../lib")
    return root


def describe_tree(root):
    """All that a copy must keep, and apart from it each file's content."""
    shapes, contents = {}, {}
    for path in [root, *root.rglob("*")]:
        status, name = path.lstat(), str(path.relative_to(root))
        target = os.readlink(path) if path.is_symlink() else None
        shapes[name] = status.st_mode, status.st_uid, status.st_nlink, status.st_mtime_ns, target
        if stat.S_ISREG(status.st_mode):
            contents[name] = path.read_bytes()
    return shapes, contents
