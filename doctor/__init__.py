"""`reelq doctor`: checks on the user's own machine that reelq will work there."""
