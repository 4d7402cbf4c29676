"""Settings: their defaults, loading them, and filling them in from weights and data."""
