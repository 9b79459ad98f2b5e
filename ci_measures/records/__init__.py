"""What a run stores: its folder, and every migration of what earlier releases stored."""
