"""Recordings of optimized files, in the terms of the file that they were made from."""
