"""From what the user wrote to what the run does: joins the sections, checks them, and fills in the defaults."""
