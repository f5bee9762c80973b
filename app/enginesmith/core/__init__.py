"""The types and errors that every process shares. Nothing here does I/O of its own accord."""
