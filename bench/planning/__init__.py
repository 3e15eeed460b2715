"""`reelq plan`: ranks a node's layouts from stored measurements. It needs no GPU or download."""
