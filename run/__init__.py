"""What surrounds the loop: settings, starting ranks, putting the parts together, and logs."""
