"""This half runs in a build: it adapts the graph, and judges its outputs."""
