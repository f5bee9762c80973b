"""Runners, transport, batching and loading."""
