"""The gated delta rule and Mamba2."""
