"""Solve ``A θ = b`` from a stream of noisy observations, with a bootstrap ensemble. No RL here."""
