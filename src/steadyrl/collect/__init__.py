"""Collecting experience: the rollout workers, and the env pool that drives them."""
