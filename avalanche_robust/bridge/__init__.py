"""All that knows the insides of Avalanche."""
