"""The heads that classify, refine and segment proposals."""
