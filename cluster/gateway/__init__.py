"""Carries requests between the HTTP API and the replicas."""
