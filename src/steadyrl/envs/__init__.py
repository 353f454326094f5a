"""Finds and builds the user's envs, and adapts each kind to `core.envs.Envs`. No torch."""
