"""The JSON Schema of topology files. Run this module to print it for topologies/schema.json."""

import json
from typing import Any

from shardline.cluster.topology.spec import Topology


def json_schema() -> dict[str, Any]:
    schema = Topology.model_json_schema()
    # Between them, these say: prefill and decode go together, and never with workers.
    schema["$defs"]["ModelSpec"] |= {
        "dependentRequired": {"prefill": ["decode"], "decode": ["prefill"]},
        "not": {"required": ["workers", "prefill"]},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
