"""From bytes to functions and their control-flow graphs."""
