"""Between rollouts and updates: the epochs of on-policy learning, and the replay buffer."""
