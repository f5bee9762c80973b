"""The build worker: it claims builds, and runs each in a child."""
