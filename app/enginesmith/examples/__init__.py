"""An upload's examples: requests with their right replies, which guard its version.

`file` reads them, `judge` holds a reply against one, `verdict` goes through them all, and `guard`
runs them on an engine.
"""
