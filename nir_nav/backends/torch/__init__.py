"""The `torch` back end: the reference, in plain torch operations. Imports no kernel."""
