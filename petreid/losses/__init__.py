"""Losses, all in fp32. Those that the `loss` setting names are modules called as ``loss(embeddings, labels)``."""
