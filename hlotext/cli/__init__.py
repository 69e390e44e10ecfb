"""The commands. They parse words, call the library and show the result."""
