"""Networks, and what stands between them and an env: normalisers, distributions, the actor."""
