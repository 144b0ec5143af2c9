"""The types that sources, estimators and reports share."""
