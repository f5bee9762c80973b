"""The first step of a build finds what the model takes, and settles its profiles."""
