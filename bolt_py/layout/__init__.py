"""Orders of blocks and functions: sizes and counts in, an order out."""
