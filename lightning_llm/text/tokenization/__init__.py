"""Loading tokenizers, and running them quickly and safely."""
