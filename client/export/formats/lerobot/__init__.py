"""LeRobot v3: a dataset of episodes, each with its videos and a table of steps."""
