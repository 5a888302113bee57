"""What a run keeps in its folder, and the rules for it. No torch, so the launchers share them."""
