"""The last step of a build compares the engine with the upload, and proves batching."""
