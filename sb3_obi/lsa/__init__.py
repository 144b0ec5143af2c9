"""Linear stochastic approximation (LSA): solve ``A θ = b`` from noisy observations, with a bootstrap ensemble."""
