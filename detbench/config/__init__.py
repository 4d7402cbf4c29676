"""The config keys, and loading their values from YAML files, overrides and plug-ins."""
