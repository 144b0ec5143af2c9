"""One folder for each estimator."""
