"""Stable-Baselines3 models as policies."""
