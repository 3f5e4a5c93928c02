"""Inertial navigation: the only package that knows of an IMU."""
