"""The off-policy feed: a ring of rows, the transitions in it, and how they are drawn."""
