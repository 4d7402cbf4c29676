"""From a config, weights and classes to a model that is ready to run."""
