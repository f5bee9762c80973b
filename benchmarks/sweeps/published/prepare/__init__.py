"""Downloads or exports each model, with its requests. The only part that needs PyTorch."""
