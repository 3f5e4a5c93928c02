"""The Loihi 2 target, as Lava's stock processes define it."""
