"""Treats a training script as an arm: its files, its command, its copy on a worker and its printed score."""
