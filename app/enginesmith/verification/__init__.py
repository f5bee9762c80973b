"""An engine's answers against the reference's. Builds and runners both use it."""
