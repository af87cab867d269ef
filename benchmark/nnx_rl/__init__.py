"""What the commands of benchmark/ share."""
