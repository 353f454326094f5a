"""Sources of experience other than envs that the run steps itself."""
