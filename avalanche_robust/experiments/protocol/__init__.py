"""What the runs of a comparison share: their options, and how the data become stages."""
