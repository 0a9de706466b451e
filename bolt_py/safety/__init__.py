"""What may move and what may be edited, from the input's bytes alone."""
