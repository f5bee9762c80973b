"""The supervisor process: it starts the others, and decides which engines are loaded."""
