# Float32 throughout and greedy, to compare with another library.
precision: 32-true
temperature: 0
