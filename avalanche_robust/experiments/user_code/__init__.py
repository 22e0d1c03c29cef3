"""Methods and models that users write themselves."""
