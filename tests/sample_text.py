"""A text for `byte_gpt`, which is the same on every machine."""

import random
import string


def write_sample_text(folder):
    """Write 15,000 words, drawn from 300 made-up ones by Zipf's law, and return the file's path."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=3 + rank % 5)) for rank in range(300)]
    path = folder / "sample.txt"
    path.write_text(" ".join(draw.choices(words, [1 / (rank + 5) for rank in range(300)], k=15_000)))
    return str(path)
