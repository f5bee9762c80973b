"""The steps of one build, in the worker's child."""
