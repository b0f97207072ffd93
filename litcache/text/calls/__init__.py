"""Tool calls and thinking: the formats that models write them in, and how those are read, written and found."""
