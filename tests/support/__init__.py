import os

TRIALS = int(os.environ.get("CLARET_TEST_TRIALS", "150"))  # of each seeded test; ci/fuzz asks for more
