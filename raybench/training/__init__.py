"""Trains and scores one run at a time, in plain PyTorch and without Ray.

`reference` is the loop that defines what a run means. `factory` starts a run, `scoring` evaluates it, and
`checkpoints` saves and resumes it. `loop`, `function` and `script` are the runners of ideas, trainers and
scripts. Most other modules are guards, which keep runs independent and the two arms' work comparable.
"""
