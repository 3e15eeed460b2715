"""What a LeRobot episode takes along from its dataset, through a batch, into a new dataset."""
