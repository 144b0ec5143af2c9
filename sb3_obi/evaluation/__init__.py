"""From transitions to an estimate: memories, the TD family and the guards behind the promise."""
