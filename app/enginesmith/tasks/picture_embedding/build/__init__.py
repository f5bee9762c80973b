"""Builds a model that embeds pictures."""
