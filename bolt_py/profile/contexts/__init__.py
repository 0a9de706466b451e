"""Calling contexts, from samples that have both a call chain and a branch stack."""
