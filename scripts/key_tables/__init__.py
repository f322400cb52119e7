"""Read the config keys of a predicted runtime from a checkout of its source."""
