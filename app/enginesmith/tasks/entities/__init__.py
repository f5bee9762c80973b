"""Named entities: a model that labels each token gives the names in a text, with their places."""
