"""Cuts a failing graph down to the first node at fault."""
