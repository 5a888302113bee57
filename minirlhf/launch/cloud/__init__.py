"""What only the launchers that rent a machine share."""
