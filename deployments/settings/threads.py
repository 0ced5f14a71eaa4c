"""How torch's threads wait."""

# OpenMP's idle threads spin for this many turns. Its default takes the cores from the other model on the machine.
SPIN_COUNT = "10000"
