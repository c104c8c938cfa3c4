"""The run folder: its description, snapshots, generations, events and status."""
