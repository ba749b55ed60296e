"""What is done with a device: runs, checks and profiles. Imports neither Ray nor TVM."""
