"""One small protocol for policies, and its tabular and Stable-Baselines3 forms."""
