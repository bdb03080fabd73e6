"""The loop that joins the layers: describe, check, train, store, decide, report."""
