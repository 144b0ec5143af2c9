"""Steps from running envs."""
