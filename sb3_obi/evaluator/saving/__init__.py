"""Save evaluators and callbacks to files, and load them without running any code from the file."""
