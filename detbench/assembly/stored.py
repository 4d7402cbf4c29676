"""Converts a config into the settings that a checkpoint stores."""

from detbench.config.node import Config
from detbench.config.plugins import plugins_of
from detbench.weights.record import StoredSettings


def settings_to_store(cfg: Config) -> StoredSettings:
    return StoredSettings(config=cfg.to_dict(), derived=list(cfg.derived), plugins=plugins_of(cfg))
