"""Real models of text: their answers against the reference libraries, and their speed."""
