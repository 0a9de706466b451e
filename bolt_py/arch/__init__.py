"""All that knows an instruction set."""
