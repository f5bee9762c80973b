"""Image inputs take picture files, which are fitted to the model's size."""
