"""Reading data, training, predicting and the run folder. Nothing here imports a plugin."""
