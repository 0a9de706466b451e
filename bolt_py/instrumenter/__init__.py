"""Counter placement and the start-up code of instrumented programs."""
