"""The experiment harness behind the `avalanche-robust` command."""
