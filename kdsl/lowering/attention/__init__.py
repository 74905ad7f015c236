"""The stream schedule's launches: attention, with any score, mask and sums."""
