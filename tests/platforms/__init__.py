"""A smoke suite for a new platform: `python -m tests.platforms`. It needs only the package's dependencies."""
