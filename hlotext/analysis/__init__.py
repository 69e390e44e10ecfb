"""Tools that show what a module costs, what the compiler did to it, and where it goes wrong."""
