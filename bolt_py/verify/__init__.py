"""Reading an optimized file back and checking it against its input. See docs/verifier.md."""
