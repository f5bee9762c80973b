"""The second step of a build repairs the graph if it must, sets its precision, and compiles it."""
