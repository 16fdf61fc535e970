"""Checkpoints and folders: reading them into models, and writing them safely."""
