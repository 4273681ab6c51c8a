"""What is particular to Whisper: its prompts, its decoding by windows, and error rates."""
