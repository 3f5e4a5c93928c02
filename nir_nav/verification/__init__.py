"""The links that `verify` checks, and the same checks for other commands."""
