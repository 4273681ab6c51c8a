"""What watches and steers a run of `fit`."""
