"""Policies that RLlib or Stable-Baselines3 trained, read without either library. See docs/importing.md."""
