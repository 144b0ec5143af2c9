"""Run each as ``python -m benchmarks.<name>`` from the repository's root."""
