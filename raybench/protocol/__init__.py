"""What to run next: grids, selection and looks. No torch, no Ray, no I/O."""
