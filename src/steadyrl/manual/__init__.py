"""What is generated from the settings' types, and the files that `steadyrl init` starts a project with."""
