"""What the library asks of its host: files, threads, devices, optional packages and users' own code."""
