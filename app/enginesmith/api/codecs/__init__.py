"""Bodies to arrays and back: JSON, forms, .npy files and pictures."""
