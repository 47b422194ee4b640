"""Keeps the replicas of a model placed, started and alive. No token passes through here."""
