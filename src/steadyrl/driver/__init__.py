"""What the process that owns a run does around the loop: builds its parts and hooks, saves it, and restores it."""
