"""Images in conversations: finding them, reading them, and what a transformers processor makes of them."""
