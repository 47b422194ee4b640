"""Moves rows between a step and the part of it that one rank attends for."""
