"""dSprites and the synthetic laws."""
