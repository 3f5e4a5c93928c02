"""From a loaded Model to a program for its target, and to a checked run or an inspection."""
