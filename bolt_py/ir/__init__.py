"""The typed representation: functions as they are, their copies as planned, and reasons."""
