"""Transitions from running envs: a model's training steps, or the episodes that a policy plays for us."""
