"""Choosing, from counts, what moves and in which order."""
