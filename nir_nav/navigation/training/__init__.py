"""Recipes, augmentation, losses and filter fitting for navigation models."""
