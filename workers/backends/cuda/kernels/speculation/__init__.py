"""The kernels of speculation: resolving and accepting, lookup, and what lies between the passes of a draft."""
