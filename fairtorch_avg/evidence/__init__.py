"""What fresh rows can show about a head: intervals, tests of a goal, and the audit."""
