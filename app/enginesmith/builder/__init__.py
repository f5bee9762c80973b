"""From an upload to an engine. Each folder is a process of its own."""
