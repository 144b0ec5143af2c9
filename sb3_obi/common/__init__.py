"""Arrays, spaces, copies, generators, and what SB3 does not promise."""
