"""Text in: tokenizing, and the protocols of OpenAI and Text Embeddings Inference."""
