"""Compares two builds of a model: what they take, what they answer, and how fast."""
