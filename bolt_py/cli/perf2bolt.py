"""The `perf2bolt` command."""

import argparse

from bolt_py import pipeline
from bolt_py.options import AggregateOptions


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("binary")
    parser.add_argument("-p", action="append")
    parser.add_argument("-o")
    parser.add_argument("--profile-format", default="fdata")
    a = parser.parse_args()
    print(pipeline.aggregate(a.binary, a.p, a.o, AggregateOptions(format=a.profile_format)))
    return 0
