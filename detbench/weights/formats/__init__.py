"""One module for each library whose weights can be read."""
