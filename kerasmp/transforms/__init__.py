"""What a model and its training hold in memory."""
