"""Plans the runs of a comparison, trains each in its own process, and records its end."""
