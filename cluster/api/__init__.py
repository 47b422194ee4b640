"""The HTTP API. Routes translate their wire format to and from `answer`, which knows none."""
