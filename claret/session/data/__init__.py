"""The data files that users have: arrays, CSV tables and folders of images."""
