"""The text tasks embed, rerank and classify texts, by the model's own tokenizer."""
