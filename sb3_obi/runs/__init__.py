"""Jobs that take one call, here or on workers."""
