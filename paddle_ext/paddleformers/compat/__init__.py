"""The private names of PaddleFormers that we use, by subject."""
