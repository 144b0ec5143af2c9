"""The TD methods as published, which estimate TD's fixed point for a set of features."""
