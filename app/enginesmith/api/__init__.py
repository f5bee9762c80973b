"""Routes, wire formats, errors and access."""
