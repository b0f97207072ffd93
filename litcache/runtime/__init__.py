"""Running a network's cached steps: the executor, recordings, and noticing when the network has changed."""
