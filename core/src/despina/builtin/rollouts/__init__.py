"""Stages a version beside the live one, gives it traffic, promotes it or rolls it back."""
