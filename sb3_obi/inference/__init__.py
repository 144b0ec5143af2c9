"""Confidence intervals and tests from an ensemble. Nothing here is specific to RL."""
