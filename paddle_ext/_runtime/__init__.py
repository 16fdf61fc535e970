"""What every op needs at run time: the native library, dispatch, AMP and NumPy arrays."""
