"""Running the devices of a partitioned module: as threads of one process, or as MPI ranks."""
