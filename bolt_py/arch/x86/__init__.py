"""Decoding and encoding: the only importers of capstone and keystone."""
