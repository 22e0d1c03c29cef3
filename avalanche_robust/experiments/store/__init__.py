"""What a run leaves on disk, and reading that again in any later release."""
