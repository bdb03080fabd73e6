"""A class or a trainer that lives only in memory, written out as a module that any worker can load."""
