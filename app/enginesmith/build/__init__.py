"""The build worker, and the steps of one build."""
