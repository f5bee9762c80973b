"""Models that are uploaded by one command, and judged by the libraries that made them."""
