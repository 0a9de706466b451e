"""Counts for blocks and edges from profiles that lack some of them."""
