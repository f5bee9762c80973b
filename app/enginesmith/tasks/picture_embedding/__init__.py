"""With task=embed and an image input, a model gives one vector for each picture."""
