"""Arrays in files, made up from a seed, and on the screen."""
