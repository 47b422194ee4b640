"""Proves each prefill-to-decode path correct before it carries traffic."""
