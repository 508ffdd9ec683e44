"""Average a run as soon as it ends. Deploy nightly.yaml first, with or without a schedule."""

from train import train

import avgtasks

if __name__ == "__main__":
    avgtasks.trigger("spirals", train())  # the recipe's register.name, and the run's id
