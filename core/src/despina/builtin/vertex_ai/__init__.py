"""Serves on Google Vertex AI: its port, and the variables that it sets."""
