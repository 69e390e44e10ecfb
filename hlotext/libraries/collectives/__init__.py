"""What each collective op means, whatever carries the data between the devices."""
