"""Episode scores: the estimator that assumes only the behaviour's probabilities."""
