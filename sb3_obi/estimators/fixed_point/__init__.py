"""TD's fixed point, as published."""
