"""A module for each library, with one context manager: `start(work, which, threads, workers)`.

`which` names steadyrl's variant, or the peer. It yields two functions: one trains for a chunk and returns the env
steps so far, and one counts the trained parameters, as a check that the sides have the same networks.
"""
