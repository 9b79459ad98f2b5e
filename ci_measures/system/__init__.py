"""What the library asks of its host: files, threads, devices, config files, optional packages and users' own code."""
