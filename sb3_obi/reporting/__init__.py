"""Show estimates in TensorBoard and in SB3's logs."""
