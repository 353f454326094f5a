"""What is generated from the settings' types, and the files that `steadyrl new` starts a project with."""
