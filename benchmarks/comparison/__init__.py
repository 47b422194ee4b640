"""The parts of against_vllm.py. `side` and `vllm_engine` run beside vLLM, where Shardline may be missing."""
