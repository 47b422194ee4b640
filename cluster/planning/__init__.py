"""What a topology would need and deliver, worked out from config.json alone."""
