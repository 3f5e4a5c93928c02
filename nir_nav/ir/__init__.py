"""The target-neutral intermediate representation. Depends only on numpy and scipy."""
