"""TD with one feature for each state, solved from counts of the transitions. It serves finite spaces."""
