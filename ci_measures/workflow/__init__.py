"""What training runs and studies share: configs from files and flags, run folders, and sweeps."""
