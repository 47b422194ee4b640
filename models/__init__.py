"""What a model is: config, checkpoint, families, sharding rules, tokenizer and chat template."""
