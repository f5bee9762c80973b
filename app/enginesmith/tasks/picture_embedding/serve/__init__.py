"""Serves a model that embeds pictures."""
