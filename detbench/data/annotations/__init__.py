"""A data set's labels as arrays, and the checks and repairs that every format gets."""
