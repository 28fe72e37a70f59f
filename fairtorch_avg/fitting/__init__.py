"""From rows to a front, and from a front to a head."""
