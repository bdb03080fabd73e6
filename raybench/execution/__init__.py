"""Where jobs run: Ray start-up, Tune trials, the actor pool and isolated child processes."""
