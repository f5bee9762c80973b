"""From a decoded request to a runner and back, whichever protocol brought it."""
