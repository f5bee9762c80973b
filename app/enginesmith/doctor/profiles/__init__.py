"""Which shapes a model takes, and inputs of those shapes."""
