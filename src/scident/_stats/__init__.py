"""The statistics: arrays in, arrays out. Nothing here knows of a screen."""
