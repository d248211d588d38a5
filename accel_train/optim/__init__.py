"""Defines the optimizers and the learning-rate schedules."""
