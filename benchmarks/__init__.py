"""Speed and accuracy targets, each measured beside a baseline in the same run."""
