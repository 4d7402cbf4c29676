"""ResNet bodies and the feature pyramid."""
