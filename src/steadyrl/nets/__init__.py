"""Networks, what stands between them and an env, and the guards round a user's own modules."""
