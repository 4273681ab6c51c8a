"""Tools that examine a model on a device."""
