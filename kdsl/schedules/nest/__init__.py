"""The map and reduce schedules, which share one loop nest and take any kernel."""
