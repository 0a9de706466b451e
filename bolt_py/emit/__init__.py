"""New code, its unwind data, and the patches that lead to it."""
