"""What `shardline serve` does on its own machine: check it, find a Ray cluster, deploy, and report."""
