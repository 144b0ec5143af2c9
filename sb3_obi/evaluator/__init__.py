"""The streaming object: what it keeps, its choice of estimator, and merging."""
