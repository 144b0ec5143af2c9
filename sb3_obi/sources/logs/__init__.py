"""Steps that were stored."""
