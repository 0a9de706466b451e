"""Running a user's command with another file in the place of the binary."""
