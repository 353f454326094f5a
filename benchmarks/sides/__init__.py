"""A module for each library, with one context manager: `start(work, which, threads, workers)`.

`which` names steadyrl's variant, or the peer. It yields two functions: one trains for a chunk and returns the env
steps and the updates so far, and one counts the trained parameters. Updates and parameters are checked against
steadyrl's, except where a library hides them and gives None.
"""
