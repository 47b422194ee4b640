"""The parts of against_vllm.py. `side` and `vllm_engine` run in vLLM's environment, and must not import Shardline."""
