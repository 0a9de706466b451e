"""The input's image, symbols and addresses, recovered from an output alone."""
