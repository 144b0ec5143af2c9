"""Read recorded steps from tables, replay buffers and Minari datasets."""
