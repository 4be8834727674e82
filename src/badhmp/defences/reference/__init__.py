"""The reference model: a new network that learns the forecasts of a suspect model on trusted motion."""
