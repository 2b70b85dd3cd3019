"""Errors that answer PyTorch's spelling of something with ours."""
