"""What a compiled module is to its caller: arguments, results and memory."""
