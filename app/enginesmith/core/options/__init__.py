"""The options of an upload, and their parsers."""
