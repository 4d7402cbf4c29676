"""Bodies from the timm library. It takes seconds to import, so only `architecture` does, late."""
