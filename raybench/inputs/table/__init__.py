"""A user's table as a track: `--data houses.csv --target price`."""
