"""Show estimates in TensorBoard, SB3's logs, tables and plots, and read them back from a run's folder."""
