"""The prefix cache: which sequences stay warm, which one a prompt carries on from, eviction, and the disk tier."""
