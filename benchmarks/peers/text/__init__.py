"""Despina beside the servers that specialise in embeddings and reranking."""
