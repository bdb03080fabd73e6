"""The contracts that tracks and ideas are written against, and how their files are found and loaded."""
