"""The control plane and the API: CLI, topology, placement, controller, router and gateway."""
