"""Bodies from the timm library. It takes seconds to import, so functions import it late."""
